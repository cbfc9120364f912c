"""What a search holds besides the evaluations of its function: raw samples, and the optimiser's workspace."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from botorch.acquisition import OneShotAcquisitionFunction
from torch import Tensor
from torch.quasirandom import SobolEngine

# Copies of the raw samples that BoTorch holds at once, beyond the first.
_FIXING_COPIES, _AROUND_BEST_COPIES, _OTHER_GENERATOR_COPIES = 2, 5, 3
# L-BFGS-B keeps 25 vectors, and its caller has points, gradients and bounds.
_LBFGS_VECTORS, _SLSQP_MATRICES = 40, 9
_BYTES_PER_BOUND = 300  # BoTorch lists them as Python objects.
_WORKSPACE_SHARE, _RAW_SHARE_OF_DEVICE = 0.5, 0.25


@dataclass(frozen=True)
class Search:
    """The sizes of one call.

    Attributes:
        differentiates: Whether it asks for gradients.
        later_pending: How many of its own candidates are pending when it looks for the last.
        raw_bytes: What the raw samples hold while they are scored, and `drawing_bytes` while they are drawn.
        open_limits: Those of BoTorch's batch limits that the user has not set.
    """

    differentiates: bool = False
    later_pending: int = 0
    raw_samples: int = 0
    raw_bytes: int = 0
    drawing_bytes: int = 0
    restarts: int = 0
    variables: int = 0
    is_constrained: bool = False
    on_host: bool = True
    open_limits: frozenset[str] = frozenset()

    @staticmethod
    def among(given: dict[str, Any]) -> "Search":
        """Describe a call of `optimize_acqf_discrete`."""
        choices = given["choices"]
        count = len(choices) if choices.dim() else 0
        return Search(later_pending=max(0, min(_count(given["q"]), count) - 1), raw_bytes=count, on_host=choices.is_cpu)

    @staticmethod
    def within_bounds(call: inspect.BoundArguments, functions: list[Any]) -> "Search":
        """Describe a call of any of the others. Sizes that make no sense count as none, for BoTorch to refuse."""
        defaults = {name: each.default for name, each in call.signature.parameters.items()}
        given = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
        given |= call.arguments
        bounds, options = given["bounds"], given.get("options") or {}
        q, later = _count(given.get("q", len(functions))), 0
        if given.get("sequential", True):
            q, later = min(q, 1), max(0, q - 1)
        one_shot = [function for function in functions if isinstance(function, OneShotAcquisitionFunction)]
        q = max([q, *(_count(function.get_augmented_q_batch_size(q)) for function in one_shot)])
        variables = q * (bounds.size(-1) if bounds.dim() else 0)

        restarts, starts = _count(given["num_restarts"]), given.get("batch_initial_conditions")
        has_starts = isinstance(starts, Tensor) and (starts.dim() < 3 or len(starts) >= restarts)
        raw_samples = 0 if has_starts else _count(given["raw_samples"])
        raw_bytes = 0 if given.get("ic_generator") else raw_samples * variables * bounds.element_size()
        is_linear = bool(given.get("inequality_constraints") or given.get("equality_constraints"))
        is_sobol = not is_linear and variables <= SobolEngine.MAXDIM and "discrete_dims" not in given
        around_best = bool(options.get("sample_around_best"))
        fixes = given.get("fixed_features") is not None or bool(given.get("fixed_features_list"))
        copies = max(
            _FIXING_COPIES * fixes * (1 + around_best) + 2 * around_best,
            _AROUND_BEST_COPIES * around_best,
            _OTHER_GENERATOR_COPIES * (not is_sobol),
        )

        open_limits = set() if "batch_limit" in options else {"batch_limit", "init_batch_limit"} - set(options)
        if is_nonlinear := bool(given.get("nonlinear_inequality_constraints")):  # Then it takes one restart at a time.
            restarts = min(restarts, 1)
        return Search(
            differentiates=bool(options.get("with_grad", True)),
            later_pending=later,
            raw_samples=raw_samples,
            raw_bytes=raw_bytes * (1 + 2 * around_best),
            drawing_bytes=raw_bytes * (1 + copies),
            restarts=min(restarts, _count(options.get("batch_limit", restarts))),
            variables=0 if given.get("gen_candidates") else variables,
            is_constrained=is_linear or is_nonlinear,
            on_host=bounds.is_cpu,
            open_limits=frozenset(open_limits),
        )

    def least_bytes(self) -> int:
        """Count what it needs of the budget, if the function's evaluations needed nothing."""
        if not self.on_host:  # Raw samples are drawn on the host, and SciPy works there.
            return 0
        return max(self.drawing_bytes, self._workspace(1 if "batch_limit" in self.open_limits else self.restarts))

    def held_bytes(self, budget: int, with_gradient: bool) -> int:
        """Count what it holds of the budget while the function is evaluated."""
        if not self.on_host:
            return 0 if with_gradient else min(self.raw_bytes, int(_RAW_SHARE_OF_DEVICE * budget))
        workspace = self._workspace(self._restarts_at_once(budget))
        return workspace if with_gradient else max(self.raw_bytes, 0 if self.differentiates else workspace)

    def batch_limits(self, budget: int) -> dict[str, int]:
        """Lower BoTorch's batch limits, where what it holds for a whole batch would take too much."""
        limits = {}
        if not self.on_host and "init_batch_limit" in self.open_limits and self.raw_samples:
            if (room := _RAW_SHARE_OF_DEVICE * budget) < self.raw_bytes:
                limits["init_batch_limit"] = max(1, int(self.raw_samples * room / self.raw_bytes))
        elif (restarts := self._restarts_at_once(budget)) < self.restarts:
            limits["batch_limit"] = restarts
            if "init_batch_limit" in self.open_limits and self.raw_samples:  # Else it would follow `batch_limit`.
                limits["init_batch_limit"] = self.raw_samples
        return limits

    def _restarts_at_once(self, budget: int) -> int:
        restarts = self.restarts
        while self.on_host and "batch_limit" in self.open_limits and restarts > 1:
            if self._workspace(restarts) <= _WORKSPACE_SHARE * budget:
                break
            restarts = math.floor(0.8 * restarts)
        return restarts

    def _workspace(self, restarts: int) -> int:
        variables = restarts * self.variables
        floats = _SLSQP_MATRICES * variables**2 if self.is_constrained else _LBFGS_VECTORS * variables
        return 8 * floats + _BYTES_PER_BOUND * self.variables


def _count(value: Any) -> int:
    return max(0, int(value)) if hasattr(value, "__index__") else 0
