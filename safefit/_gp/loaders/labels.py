"""The targets that each of GPyTorch's likelihoods can mean. Given others, some learn nonsense without a word."""

import torch
from gpytorch import likelihoods
from torch import Tensor

from safefit._tables.frames import listed


def require_labels(targets: Tensor, likelihood: likelihoods.Likelihood, what: str) -> None:
    """Check that the likelihood gives every target a meaning.

    Raises:
        ValueError: If it does not. The message calls the targets `what`.
    """
    y = signed(targets)
    if _is(likelihood, "BernoulliLikelihood"):
        # GPyTorch reads labels as signs if any is -1. A 0 among those would count for neither class.
        valid, meant = (y == 1) | (y == torch.where((y == -1).any(), -1, 0)), "0 and 1"
    elif _is(likelihood, "SoftmaxLikelihood"):
        classes = likelihood.num_classes
        valid, meant = (y >= 0) & (y < classes) & (y % 1 == 0), f"the classes 0 to {classes - 1}"
    elif _is(likelihood, "BetaLikelihood"):
        valid, meant = (y > 0) & (y < 1), "values strictly between 0 and 1"
    elif _is(likelihood, "PoissonLikelihood") or _is(likelihood, "NegativeBinomialLikelihood"):
        valid, meant = (y >= 0) & (y % 1 == 0), "counts: 0, 1, 2 and so on"
    else:
        return
    if not bool(valid.all()):
        raise ValueError(
            f"{what} include {listed(y[~valid].cpu().unique().tolist(), 4)}, but a {type(likelihood).__name__} takes "
            f"only {meant}. Recode the targets, or use another likelihood."
        )


def signed(tensor: Tensor) -> Tensor:
    """Convert booleans and small or unsigned integers to int64. In uint8, a likelihood's 2y − 1 is 255 for y = 0."""
    return tensor if tensor.is_floating_point() else tensor.long()


def _is(likelihood: likelihoods.Likelihood, name: str) -> bool:
    """Tell whether it has that class's density. A subclass with its own may take soft labels, say."""
    kind = getattr(likelihoods, name, ())  # Some are newer than GPyTorch 1.14.
    return isinstance(likelihood, kind) and all(
        getattr(type(likelihood), each) is getattr(kind, each) for each in ("forward", "expected_log_prob")
    )
