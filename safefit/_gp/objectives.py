"""The loss of an MLL and its gradients, for any optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import HadamardGaussianLikelihood
from gpytorch.likelihoods.noise_models import HeteroskedasticNoise
from torch import Tensor

from safefit._gp.batches import Batch, Batches
from safefit._gp.models import is_botorch, is_variational
from safefit._gp.shapes import aligned_targets


class Objective:
    """Evaluates the loss. No graph outlives an evaluation."""

    strategy: str

    def __init__(self, mll: Any) -> None:
        self.mll = mll
        self._parameters = list(mll.parameters())
        self._active_dims = [(module, module.active_dims) for module in mll.modules() if isinstance(module, Kernel)]

    def evaluate(self, **kwargs: Any) -> Tensor:
        """The detached loss, one for each model of a batch. The gradients of its sum are left in `.grad`."""
        for parameter in self._parameters:
            parameter.grad = None
        try:
            with torch.enable_grad():
                return self._backward(**kwargs).detach()
        except BaseException:
            # GPyTorch unsets active_dims while it evaluates a kernel, and does not put it back after an error.
            for kernel, active_dims in self._active_dims:
                kernel.active_dims = active_dims
            raise

    def next_batch(self) -> None:
        """Move on to the data of the next step."""

    def follow_model(self) -> None:
        """Called when the model's dtype has changed."""

    def close(self) -> None:
        """Drop whatever is kept between evaluations."""

    def _backward(self, **kwargs: Any) -> Tensor:
        raise NotImplementedError


class WholeData(Objective):
    """Upstream's own forward and backward pass, over the data that the model holds."""

    strategy = "upstream's closure"

    def __init__(self, mll: Any) -> None:
        super().__init__(mll)
        self._forward = _forward_of(mll)

    def _backward(self, **kwargs: Any) -> Tensor:
        loss = self._forward(**kwargs)
        loss.sum().backward()
        return loss


class Minibatches(Objective):
    strategy = "minibatches"

    def __init__(self, mll: Any, loader: Iterable[Any], owner: Any) -> None:
        super().__init__(mll)
        self.batches = Batches(loader, mll, owner)
        self._batch: Batch | None = None

    def next_batch(self) -> None:
        self._batch = None
        self._batch = next(self.batches)

    def follow_model(self) -> None:
        self.batches.follow_model()
        self._batch = self._batch and self.batches.converted(self._batch)

    def close(self) -> None:
        self._batch = None
        self.batches.close()

    def _backward(self, **kwargs: Any) -> Tensor:
        assert self._batch is not None
        loss = variational_loss(self.mll, self._batch, kwargs)
        loss.sum().backward()
        return loss


def variational_loss(mll: Any, batch: Batch, kwargs: dict[str, Any]) -> Tensor:
    output = mll.model(*batch.inputs)
    targets = aligned_targets(batch.targets, output, mll.likelihood)
    terms = mll(output, targets, *batch.arguments, **batch.keywords, **kwargs)
    if isinstance(terms, tuple):  # combine_terms=False
        likelihood, divergence, prior, *added = terms
        return divergence + sum(added) - likelihood - prior
    return -terms


def likelihood_arguments(model: Any) -> tuple[Tensor, ...]:
    """What an exact GP's MLL is given after the targets."""
    if hasattr(model, "transform_inputs"):
        return tuple(model.transform_inputs(X=inputs) for inputs in model.train_inputs)
    # A plain model's own added loss terms may take no arguments, so the inputs go only where they are needed.
    if isinstance(model.likelihood, HadamardGaussianLikelihood):
        return (model.train_inputs[-1],)
    return (
        tuple(model.train_inputs)
        if isinstance(getattr(model.likelihood, "noise_covar", None), HeteroskedasticNoise)
        else ()
    )


def has_custom_loss(mll: Any) -> bool:
    return hasattr(mll, "compute_custom_loss") or hasattr(mll.model, "compute_custom_loss")


def _forward_of(mll: Any) -> Callable[..., Tensor]:
    model = mll.model
    if hasattr(mll, "compute_custom_loss"):
        return mll.compute_custom_loss
    if hasattr(model, "compute_custom_loss"):
        return lambda **kwargs: model.compute_custom_loss(mll=mll, **kwargs)
    if hasattr(mll, "mlls"):
        parts = [_forward_of(part) for part in mll.mlls]
        return lambda **kwargs: torch.stack([part(**kwargs).sum() for part in parts]).mean()
    if is_variational(mll):
        return lambda **kwargs: variational_loss(mll, Batch(model.train_inputs, model.train_targets, (), {}), kwargs)
    if is_botorch(model):
        from botorch.optim.closures import get_loss_closure

        return get_loss_closure(mll)
    return lambda **kwargs: (
        -mll(model(*model.train_inputs), model.train_targets, *likelihood_arguments(model), **kwargs)
    )
