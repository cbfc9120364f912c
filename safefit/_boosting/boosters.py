"""Moving a Booster to the CPU and emptying its buffers."""

import copy as copying
import json
from typing import Any

from xgboost import Booster

from safefit._core.graph import Rule

# It brought `Booster.reset`, paged quantised matrices, and the Dask interface that safefit uses.
IS_XGBOOST_3 = hasattr(Booster, "reset")


def names_accelerator(device: object) -> bool:
    return device is not None and str(device) != "cpu"


def device_of(booster: Booster) -> str:
    try:
        return str(json.loads(booster.save_config())["learner"]["generic_param"]["device"])
    except ValueError:  # XGBoost cannot describe a booster that has seen no data.
        return "cpu"


def with_own_booster(estimator: Any) -> Any:
    """A copy that predicts as the estimator does now, whatever becomes of that."""
    twin = copying.copy(estimator)
    twin._Booster = estimator.get_booster().copy()
    return twin


def move_to_cpu(booster: Booster) -> None:
    booster.set_param({"device": "cpu"})
    drop_buffers(booster)


def drop_buffers(booster: Booster) -> None:
    """Free the caches of training and prediction. Saving and loading would too, but loses hyperparameters."""
    if not _is_trained(booster):
        return
    if IS_XGBOOST_3:
        booster.reset()
    else:
        twin = booster.copy()
        booster.handle, twin.handle = twin.handle, booster.handle


def _is_trained(booster: Booster) -> bool:
    try:
        return booster.num_features() > 0
    except ValueError:
        return False


class Release(Rule):
    """Empties the buffers of every Booster."""

    def replaces(self, item: object) -> bool:
        return isinstance(item, Booster)

    def replace(self, item: Any) -> object:
        drop_buffers(item)
        return item


class ToCpu(Release):
    """Also moves it to the CPU. An estimator keeps its `device` parameter, which says where a refit trains."""

    def __init__(self, copy: bool) -> None:
        self._copy = copy
        self.left_accelerator = False

    def replace(self, item: Any) -> object:
        self.left_accelerator |= names_accelerator(device_of(item))
        booster = item.copy() if self._copy else item
        move_to_cpu(booster)
        return booster
