"""Targets in the shape that the likelihood expects. A wrong shape broadcasts, and the model learns a constant."""

from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from safefit._gp.loaders.labels import signed
from safefit._gp.upstream.private import GaussianLikelihoodBase, OneDimensionalLikelihood


def aligned_targets(targets: Tensor, output: MultivariateNormal, likelihood: Likelihood) -> Tensor:
    """Drop or add a last dimension of size 1 as the model's `output` requires, or raise ValueError."""
    targets = signed(targets)
    rows, *tasks = output.event_shape
    elementwise = isinstance(likelihood, GaussianLikelihoodBase | OneDimensionalLikelihood)
    expected = (rows, *tasks) if elementwise else (rows,)
    if tuple(targets.shape[-2:]) == (rows, 1) and expected != (rows, 1):
        # Only a likelihood's author knows what it makes of a column beside several latent functions.
        if not tasks or isinstance(likelihood, SoftmaxLikelihood):
            targets = targets.squeeze(-1)
    elif expected == (rows, 1) and targets.dim() == 1:
        targets = targets.unsqueeze(-1)
    if isinstance(likelihood, SoftmaxLikelihood) and targets.shape[-1:] != (rows,):
        raise ValueError(
            f"The targets have shape {tuple(targets.shape)}, but a SoftmaxLikelihood takes one class for each of the "
            f"{rows} rows. If they are one-hot, pass targets.argmax(-1)."
        )
    if not elementwise:
        return targets
    leading = targets.shape[: targets.dim() - len(expected)]
    if tuple(targets.shape[len(leading) :]) != expected or leading.numel() > output.batch_shape.numel():
        raise ValueError(
            f"The targets have shape {tuple(targets.shape)}, but for these inputs the model predicts shape "
            f"{(*output.batch_shape, *expected)}. Give one target a row and output, or build the model with as many "
            "outputs as the targets have columns."
        )
    return targets


def squeeze_stored_targets(model: ExactGP) -> None:
    """Give an exact GP that was built on a column of targets the vector that it needs, to fit and to predict."""
    inputs, targets = model.train_inputs[0], model.train_targets
    single_output = not hasattr(model.likelihood, "num_tasks")
    if single_output and inputs.size(-2) > 1 and targets.shape == (*inputs.shape[:-1], 1):
        model.set_train_data(targets=targets.squeeze(-1), strict=False)
