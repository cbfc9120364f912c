"""Telling whether two fits are of the same model and the same data."""

import functools
import math
import reprlib
from typing import Any

import numpy as np

from safefit._core.checkpoint.signature import signature_of as signature_of

# For "model" and for "data", JSON values by label. Numbers that may differ by rounding are {"near", "within"}.
Identity = dict[str, dict[str, Any]]


def difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    """Describe the first difference.

    A label that only one side has is passed over, so that later versions may add some.
    """
    for label, ours in first.items():
        theirs = second.get(label, ours)
        if isinstance(ours, dict) and isinstance(theirs, dict) and "near" in ours and "near" in theirs:
            if math.dist(ours["near"], theirs["near"]) > max(ours["within"], theirs["within"]):
                return f"the values of {label} differ"
        elif ours != theirs and label.startswith("checksum of "):
            return f"the values of {label.removeprefix('checksum of ')} differ"
        elif ours != theirs:
            return f"{label}: {_where_they_part(ours, theirs)}"
    return None


def described(value: object) -> Any:
    """Turn a setting into a JSON value. A function or any other object counts by its name."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, functools.partial):
        value = [value.func, value.args, value.keywords]
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, dict):
        return {str(key): described(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float | str):
        return value if value == value else "nan"
    return getattr(value, "__name__", type(value).__name__)


def _where_they_part(ours: object, theirs: object) -> str:
    if isinstance(ours, list) and isinstance(theirs, list) and all(isinstance(item, str) for item in ours + theirs):
        ours, theirs = next(pair for pair in zip([*ours, None], [*theirs, None], strict=False) if pair[0] != pair[1])
    brief = reprlib.Repr()
    brief.maxstring = 120
    return f"{brief.repr(ours)} against {brief.repr(theirs)}"
