"""The CUDA device that XGBoost will train on."""

import re

import pynvml
import xgboost

from safefit._core.memory.cards import Card, visible_devices


def find_card(device: object) -> tuple[Card | None, str | None]:
    """Find the card that a value of XGBoost's `device` parameter leads to.

    Returns:
        The card, if there is one; or else, if one was asked for, why XGBoost will train on the CPU.
    """
    if not (asked := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", str(device))):
        return None, None
    if not (build := xgboost.build_info())["USE_CUDA"]:
        return None, "this build of XGBoost has no CUDA"
    try:
        pynvml.nvmlInit()
        if pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000 < build["CUDA_VERSION"][0]:
            return None, f"the driver is too old for XGBoost's CUDA {build['CUDA_VERSION'][0]}"
        if not (visible := visible_devices()):
            return None, "no GPU is visible"
        ordinal = int(asked[1] or 0) % len(visible)  # XGBoost wraps it around.
        return Card(ordinal, visible[ordinal]), None
    except pynvml.NVMLError as error:
        return None, f"NVML finds no GPU ({error})"
