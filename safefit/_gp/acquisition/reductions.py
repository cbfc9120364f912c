"""The smooth maximum and the mean of the log improvements, without the passes that guard against infinities.

BoTorch's take some twenty operations on every sample, which is most of an evaluation once the posterior is cheap.
Values that are not all finite go to BoTorch's.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from botorch.utils.safe_math import fatmax, logmeanexp
from torch import Tensor

from safefit._gp.upstream.monte_carlo import REDUCTIONS
from safefit._gp.upstream.standins import standing_in


@contextlib.contextmanager
def reducing_directly(function: Any) -> Iterator[None]:
    """Stand in for those of the function's reductions that are BoTorch's `fatmax` and `logmeanexp`."""
    with contextlib.ExitStack() as stack:
        for name in REDUCTIONS:
            own = vars(function).get(name)
            if type(own) is functools.partial and not own.args:
                for theirs, ours, keywords in ((fatmax, _fatmax, {"dim", "tau"}), (logmeanexp, _logmeanexp, {"dim"})):
                    if own.func is theirs and own.keywords.keys() == keywords:
                        stack.enter_context(standing_in(function, name, functools.partial(ours, **own.keywords)))
        yield


def _fatmax(values: Tensor, dim: int, tau: float) -> Tensor:
    """Compute the maximum with polynomial tails of Ament et al. (2023)."""
    if values.size(dim) == 1:
        return values.squeeze(dim)
    if not _are_finite(values):
        return fatmax(values, dim=dim, tau=tau)
    largest = values.amax(dim, keepdim=True)
    gaps = (largest - values) / tau + 1
    return largest.squeeze(dim) + tau * (2 / (gaps * gaps + 1)).sum(dim).log()


def _logmeanexp(values: Tensor, dim: tuple[int, ...]) -> Tensor:
    if not _are_finite(values):
        return logmeanexp(values, dim=dim)
    return torch.logsumexp(values, dim) - math.log(math.prod(values.size(axis) for axis in dim))


def _are_finite(values: Tensor) -> bool:
    return math.isfinite(values.detach().sum())
