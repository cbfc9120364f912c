"""Applying a BoTorch model's transforms to batches, as its `posterior` will apply them to test points."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from safefit._core.errors import warn
from safefit._gp.upstream.private import has_statistics

# Normalised data this far from the unit scale was not what the statistics were taken from.
_FAR = 30.0


class Transforms:
    """The transforms of `owner`, with the statistics that they learned when the model was built."""

    def __init__(self, owner: Module | None) -> None:
        self.owner: Any = owner
        self._input: Any = getattr(owner, "input_transform", None)
        self._outcome: Any = getattr(owner, "outcome_transform", None)
        self._first = True

    @torch.no_grad()
    def apply(self, x: Tensor, y: Tensor, keywords: dict[str, Tensor], where: str) -> tuple[Tensor, Tensor]:
        """Transform the inputs and the targets. A "noise" in `keywords` is rescaled with the targets."""
        if self._input is None and self._outcome is None:
            return x, y
        first, self._first = self._first, False
        if self._input is not None:
            x = self._inputs(x)
            if first and any(getattr(m, "learn_coefficients", False) for m in self._input.modules()):
                _warn_if_far(x, "input")
            if first:
                self._adopt_raw_inducing_points(x)
        if self._outcome is not None:
            y = self._targets(x, y.to(x.dtype), keywords)
            if first and hasattr(self._outcome, "stdvs"):
                _warn_if_far(y, "outcome")
        if not bool(x.isfinite().all()) or bool(y.isinf().any()) or (self._outcome is not None and y.isnan().all()):
            raise ValueError(f"{where} is NaN or infinite after the model's transforms. Check their domain.")
        return x, y

    def _inputs(self, x: Tensor) -> Tensor:
        with _in_mode(self._input, training=False):
            return self._input.preprocess_transform(x)

    def _targets(self, x: Tensor, y: Tensor, keywords: dict[str, Tensor]) -> Tensor:
        columns = y.unsqueeze(-1) if y.dim() < x.dim() else y
        noise = keywords.get("noise")
        # A model built without targets has no statistics yet. It takes them from the first batch, and keeps them.
        with _in_mode(self._outcome, training=not has_statistics(self._outcome)):
            columns, variance = self._outcome(columns, None if noise is None else noise.view_as(columns), X=x)
        if noise is not None:
            keywords["noise"] = variance.view_as(noise)
        return columns.reshape(y.shape)

    def _adopt_raw_inducing_points(self, x: Tensor) -> None:
        """Transform inducing points that are in raw units.

        BoTorch takes given inducing points as already transformed, but people pass rows of their raw data.
        """
        low, high = x.amin(-2, keepdim=True), x.amax(-2, keepdim=True)
        margin = (high - low).clamp_min(1.0)

        def share_near_data(points: Tensor) -> float:
            return float(((points >= low - margin) & (points <= high + margin)).all(-1).float().mean())

        for module in self.owner.model.modules():
            points = getattr(module, "inducing_points", None)
            untrained = not getattr(module, "variational_params_initialized", True)
            if (
                untrained
                and isinstance(points, Tensor)
                and points.size(-1) == x.size(-1)
                and share_near_data(points) < 0.5
            ):
                transformed = self._inputs(points.detach())
                if transformed.shape == points.shape and share_near_data(transformed) > 0.9:
                    points.copy_(transformed)
                    warn("The inducing points were in raw input units, so input_transform was applied to them.")


@contextlib.contextmanager
def _in_mode(transform: Module, training: bool) -> Iterator[None]:
    """Set a transform's mode for a while.

    In training mode a transform learns new statistics from whatever it is given.
    """
    was_training = transform.training
    transform.train(training)
    try:
        yield
    finally:
        transform.train(was_training)


def _warn_if_far(values: Tensor, kind: str) -> None:
    if (typical := float(values.abs().nanmedian(dim=0).values.max())) > _FAR:
        warn(
            f"The {kind} transform leaves the loader's data at a scale of {typical:.3g}, so its statistics come from "
            "rows that are not typical. Build the model on a random sample of the data, or on all of it."
        )
