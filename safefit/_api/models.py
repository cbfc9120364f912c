"""`to_cpu` and `release`, for the models of whichever frameworks the process has loaded."""

from types import FunctionType
from typing import TypeVar

from safefit._api.frameworks import frameworks_for, loaded_classes, loaded_frameworks, started_accelerators
from safefit._core.errors import warn
from safefit._core.graph import Rule, rewrite
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.tracebacks import unpinning

T = TypeVar("T")


@unpinning
def to_cpu(model: T, copy: bool = False, *, plain: bool = False) -> T:
    """Move a model to the CPU, whole: its data, priors and transforms too, without its caches and gradients.

    The result predicts as before, and can be pickled or passed to `torch.save`.

    Args:
        model: A GP, MLL, torch Module, XGBoost estimator or Booster; or a list, tuple, dict, Pipeline or fitted
            search that holds some.
        copy: If False, move it in place, as `Module.cpu()` does. If True, leave it as it is and move a copy.
        plain: Whether to make a copy of upstream's classes only, with no report. Its pickle opens without safefit.

    Returns:
        `model`, or its independent copy.

    Raises:
        TypeError: If it neither is nor holds such a model, or holds something that cannot be made plain.

    Example:
        torch.save(safefit.to_cpu(model, copy=True), "model.pt")
    """
    _require_model(model, "to_cpu")
    if not plain:
        return moved_to_cpu(model, copy)
    rules = [rule for framework in loaded_frameworks() for rule in (framework.plain_rule(), framework.cpu_rule(True))]
    return rewrite(model, [*rules, _WithoutSafefit()], copy=True)


def moved_to_cpu(model: T, copy: bool) -> T:
    """Move whatever models there are in any object."""
    rules = [framework.cpu_rule(copy) for framework in loaded_frameworks()]
    moved = rewrite(model, rules, copy=copy)
    if not copy and any(rule.left_accelerator for rule in rules):
        reclaim_everything(started_accelerators())
    return moved


@unpinning
def release(*models: object) -> None:
    """Drop the models' caches and gradients, collect garbage, and give free memory back to the system and the GPU.

    The models stay usable, and stay on their devices.

    Args:
        models: Anything that `to_cpu` takes. With none, only garbage is released.

    Raises:
        TypeError: If one of them neither is nor holds a model.

    Example:
        safefit.release(*models_of_earlier_rounds)
    """
    for model in models:
        _require_model(model, "release")
    rewrite(models, [framework.release_rule() for framework in loaded_frameworks()])
    reclaim_everything(started_accelerators())


class _WithoutSafefit(Rule):
    """Drops the attributes that safefit leaves on models, and refuses any object of its own that is still there."""

    def tidy(self, item: object) -> None:
        if vars(item).get("_safefit_wrapper") is not None:
            warn(
                "A plain MLL does not hold the module that wraps its GP, with its transforms or its network. To "
                "predict, make a plain copy of that module."
            )
        for name in [name for name in vars(item) if str(name).startswith("_safefit_")]:
            del vars(item)[name]
        self._refuse_own(type(item))

    def replaces(self, item: object) -> bool:
        if isinstance(item, type | FunctionType):
            self._refuse_own(item)
        return False

    @staticmethod
    def _refuse_own(named: type | FunctionType) -> None:
        if str(named.__module__).partition(".")[0] == "safefit":
            raise TypeError(
                f"The model holds safefit's {named.__qualname__}, so its pickle would need safefit. Remove that, or "
                "leave plain=True out."
            )


class _FindModels(Rule):
    found = False

    def replaces(self, item: object) -> bool:
        self.found = self.found or any(frameworks_for(item))
        return self.found


def _require_model(item: object, function: str) -> None:
    containers = (list, tuple, dict)
    if isinstance(item, containers) and not item:
        return
    search = _FindModels()
    if search.replaces(item) or isinstance(item, containers + loaded_classes("sklearn.base.BaseEstimator")):
        rewrite(item, [search])
    if not search.found:
        raise TypeError(
            f"safefit.{function} takes a GP, an MLL, a torch Module, an XGBoost estimator or a Booster, or a list, "
            f"dict, Pipeline or fitted search that holds one. This {type(item).__name__} is none of those."
        )
