"""Stands in for the private modules that the pickles of 0.1.0 name. Those are a stored format: never drop one."""

import sys
from importlib import import_module

_OLD_MODULES = (
    "_gp.steps",
    "_memory",
    "_memory.errors",
    "_memory.plan",
    "_memory.report",
    "_memory.rows",
    "_models",
    "_planning",
    "_prediction",
    "_scope",
    "_tensors",
    "_tensors.minimize",
    "_tensors.results",
)
sys.modules.update({f"safefit.{name}": sys.modules[__name__] for name in _OLD_MODULES})


def __getattr__(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    is_private = name in ("OptimizationResult", "OptimizationStatus")
    return getattr(import_module("safefit._torch.results") if is_private else sys.modules["safefit"], name)
