"""Moving a Booster to the CPU and emptying its buffers."""

import copy as copying
import json
from typing import Any

from xgboost import Booster

from safefit._boosting.upstream import IS_XGBOOST_3, XGBModel, names_accelerator
from safefit._core.graph import Rule
from safefit._tables.arrays import is_on_device, on_host


def with_own_booster(estimator: XGBModel) -> XGBModel:
    """Make a copy that predicts as the estimator does now, whatever becomes of that."""
    twin = copying.copy(estimator)
    twin._Booster = estimator.get_booster().copy()
    return twin


def move_to_cpu(booster: Booster) -> Booster:
    booster.set_param({"device": "cpu"})
    return drop_buffers(booster)


def drop_buffers(booster: Booster) -> Booster:
    """Free the caches of training and prediction. Saving and loading would too, but loses hyperparameters."""
    if device_of(booster) is None:
        return booster
    if IS_XGBOOST_3:
        return booster.reset()
    twin = booster.copy()
    booster.handle, twin.handle = twin.handle, booster.handle
    return booster


def device_of(booster: Booster) -> str | None:
    """Read the device of a trained booster. XGBoost cannot describe one that has seen no data."""
    try:
        return json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    except ValueError:
        return None


def beside_booster(item: object, estimator: XGBModel) -> Any:
    """Copy a GPU's array to the host if the booster is there. XGBoost would first build a matrix of it on the GPU."""
    if is_on_device(item) and not names_accelerator(device_of(estimator.get_booster())):
        return on_host(item)
    return item


class Release(Rule):
    """Empties the buffers of every Booster."""

    def replaces(self, item: object) -> bool:
        return isinstance(item, Booster)

    def replace(self, item: Booster) -> Booster:  # type: ignore[override]
        return drop_buffers(item)


class ToCpu(Release):
    """Moves every Booster to the CPU. An estimator keeps its `device` parameter, which says where a refit trains."""

    def __init__(self, copy: bool) -> None:
        self._copy, self.left_accelerator = copy, False

    def replace(self, item: Booster) -> Booster:  # type: ignore[override]
        self.left_accelerator |= names_accelerator(device_of(item))
        return move_to_cpu(item.copy() if self._copy else item)
