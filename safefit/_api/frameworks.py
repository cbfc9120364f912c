"""The table of frameworks. A package of safefit's is imported only once the user has imported its library."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from safefit._core.framework import Framework
from safefit._core.memory.pool import Pool
from safefit._core.memory.reclaim import CYCLE_BREAKERS


class Row(NamedTuple):
    """The `package` whose `framework.FRAMEWORK` serves a library, and the classes of the models that it may take."""

    library: str
    package: str
    classes: tuple[str, ...]


TABLE = (
    Row("torch", "_torch", ("torch.nn.Module",)),
    Row("gpytorch", "_gp", ("torch.nn.Module",)),  # A GP's wrapper may be any Module.
    Row("xgboost", "_boosting", ("xgboost.XGBModel", "xgboost.Booster")),
)


def loaded_frameworks() -> Iterator[Framework]:
    return (_framework_of(row) for row in TABLE if row.library in sys.modules)


def frameworks_for(model: object) -> Iterator[Framework]:
    """Yield the frameworks that may take a model of this class."""
    rows = (row for row in TABLE if row.library in sys.modules)
    return (_framework_of(row) for row in rows if isinstance(model, loaded_classes(*row.classes)))


def loaded_classes(*names: str) -> tuple[type, ...]:
    """Look classes up without importing them. An object cannot be of a class whose module was never imported."""
    homes = (name.rpartition(".") for name in names)
    return tuple(getattr(sys.modules[module], name) for module, _, name in homes if module in sys.modules)


def started_accelerators() -> list[Pool]:
    return [pool for framework in loaded_frameworks() for pool in framework.accelerators()]


def _framework_of(row: Row) -> Framework:
    return import_module(f"safefit.{row.package}.framework").FRAMEWORK


CYCLE_BREAKERS.append(lambda: sum(framework.break_cycles() for framework in loaded_frameworks()) > 0)
