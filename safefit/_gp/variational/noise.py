"""Fixed noise, which has to follow its rows through batches and their parts."""

import contextlib
import dataclasses
from collections.abc import Iterator

from gpytorch.likelihoods import Likelihood
from torch import Tensor

from safefit._gp.loaders.batches import Batch
from safefit._gp.upstream.models import stored_noise


def with_stored_noise(batch: Batch, likelihood: Likelihood) -> Batch:
    """Put the likelihood's fixed noise into the batch.

    A likelihood applies its own fixed noise to a batch of the same length, and would not to a part of it.
    """
    noise = stored_noise(likelihood)
    if noise is None or "noise" in batch.keywords or noise.size(-1) != batch.rows:
        return batch
    return dataclasses.replace(batch, keywords=batch.keywords | {"noise": noise})


@contextlib.contextmanager
def noise_applied(batch: Batch, likelihood: Likelihood) -> Iterator[dict[str, Tensor]]:
    """Lend the batch's noise to the likelihood, and give the keywords that are left.

    Passed as a keyword beside `learn_additional_noise`, GPyTorch counts it twice and leaves the learned noise out.
    """
    stored, keywords = stored_noise(likelihood), dict(batch.keywords)
    with contextlib.ExitStack() as undo:
        if stored is not None and "noise" in keywords:
            undo.callback(setattr, likelihood.noise_covar, "noise", stored)
            likelihood.noise_covar.noise = keywords.pop("noise")
        yield keywords
