"""`to_cpu` and `release`, for the models of whichever frameworks the process has loaded."""

from typing import TypeVar

from safefit._api.frameworks import frameworks_for, loaded_classes, loaded_frameworks, started_accelerators
from safefit._core.graph import Rule, rewrite
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.tracebacks import unpinning

T = TypeVar("T")


@unpinning
def to_cpu(model: T, copy: bool = False) -> T:
    """Move a model to the CPU, whole: its data, priors and transforms too, without its caches and gradients.

    The result predicts as before, and can be pickled or passed to `torch.save`.

    Args:
        model: A GP, MLL, torch Module, XGBoost estimator or Booster; or a list, tuple, dict, Pipeline or fitted
            search that holds some.
        copy: If False, move it in place, as `Module.cpu()` does. If True, leave it as it is and move a copy.

    Returns:
        `model`, or its independent copy.

    Raises:
        TypeError: If it neither is nor holds such a model.

    Example:
        torch.save(safefit.to_cpu(model, copy=True), "model.pt")
    """
    _require_model(model, "to_cpu")
    return moved_to_cpu(model, copy)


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
