"""A call of `train` or `cv` in the form of an estimator, which is what the driver fits."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from xgboost.callback import TrainingCallback

from safefit._boosting.upstream import Keywords, XGBModel, given_parameters
from safefit._core.errors import warn

Function = TypeVar("Function", bound=Callable[..., Any])
# As a list of pairs, they may name `eval_metric` several times.
Parameters: TypeAlias = Mapping[str, Any] | Sequence[tuple[str, Any]]

_ATTRIBUTES = "booster", "device", "tree_method"
_SET_BY_THE_TRAINER = "device", "tree_method", "max_cached_hist_node", "gpu_id"


class NativeCall(XGBModel):
    """Holds what shapes the trees. Its public attributes and its `kwargs` are the identity of a checkpoint."""

    def __init__(
        self,
        params: Parameters | None,
        rounds: int,
        objective: Callable[..., Any] | None,
        metric: Callable[..., Any] | None,
        callbacks: Sequence[TrainingCallback] | None,
    ) -> None:
        self._params = params = params or {}
        pairs = list(params.items() if isinstance(params, Mapping) else params)
        stated = dict(pairs)
        super().__init__(**{name: stated.pop(name, None) for name in _ATTRIBUTES})
        self.n_estimators, self.callbacks = max(0, rounds), None if callbacks is None else list(callbacks)
        # A function and a name may both be given, and each has to count.
        self.objective, self.eval_metric = objective, metric
        if objective is not None:
            stated["named_objective"] = stated.pop("objective", None)
        if stated.pop("eval_metric", None) is not None:
            stated["named_metrics"] = [value for name, value in pairs if name == "eval_metric"]
        self.kwargs, self.maximize = stated, cast(bool | None, None)
        self._at_first = given_parameters(self)

    def get_num_boosting_rounds(self) -> int:
        return cast(int, self.n_estimators)

    def native_parameters(self) -> Any:
        """Give the caller's parameters in the caller's form, with what the trainer has changed on this copy."""
        now = given_parameters(self)
        changes: Keywords = {
            name: now.get(name) for name in _SET_BY_THE_TRAINER if now.get(name) != self._at_first.get(name)
        }
        if isinstance(self._params, Mapping):
            return {**self._params, **changes}
        return [*(pair for pair in self._params if pair[0] not in changes), *changes.items()]


def positional_as_in(upstream: Callable[..., object]) -> Callable[[Function], Function]:
    """Let a function take upstream's keyword-only arguments by position, in its order and with its FutureWarning."""
    names = list(inspect.signature(upstream).parameters)

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def lenient(*args: object, **kwargs: object) -> object:
            if len(args) > len(names):
                raise TypeError(f"{function.__name__}() has names for only {len(names)} positional arguments.")
            if late := dict(zip(names[3:], args[3:], strict=False)):
                warn(f"Pass `{', '.join(late)}` as keyword args.", FutureWarning)
            return function(*args[:3], **late, **kwargs)

        return cast(Function, lenient)

    return decorate
