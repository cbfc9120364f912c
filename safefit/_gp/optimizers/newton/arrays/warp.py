"""The Kumaraswamy warp of the inputs, 1 − (1 − x^c₁)^c₀ (Snoek et al. 2014)."""

import numpy as np
from torch.nn import Module

from safefit._gp.optimizers.newton.arrays.base import Inputs
from safefit._gp.optimizers.newton.trust_region import Array


class Warp:
    def __init__(self, module: Module, inputs: Inputs, x: Array) -> None:
        event_dimensions = 2 if getattr(module, "batch_shape", ()) else 1
        self._slots = [inputs.layout.slot(module, f"concentration{index}", event_dimensions) for index in (0, 1)]
        self._inputs, self._log_x = inputs, np.log(x)

    def apply(self, values: Array) -> None:
        """Set the inputs' warped features, and their motions."""
        outer, inner = (values[slot][:, None] for slot in self._slots)
        rest = -np.expm1(inner * self._log_x)
        log_rest = np.log(rest)
        tail = np.exp(outer * log_rest)
        self._inputs.x[self._inputs.warped] = 1 - tail
        motions = -tail * log_rest, outer * tail * (1 - rest) / rest * self._log_x
        self._inputs.motions = list(zip(self._slots, motions, strict=True))
