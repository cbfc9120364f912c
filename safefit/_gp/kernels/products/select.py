"""The table of kernel products."""

from typing import NamedTuple

import torch

from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.products.check import Trial, failure
from safefit._gp.kernels.products.keops import KeOpsProduct
from safefit._gp.kernels.products.numba import NumbaProduct
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.products.triton import TritonProduct
from safefit._gp.kernels.sizing import Survey
from safefit._torch.distributed import Ranks

# The fastest first. The last serves any model, and is what the others are checked against.
PRODUCTS: tuple[KernelProduct, ...] = (TritonProduct(), KeOpsProduct(), NumbaProduct(), TiledProduct())


class Choice(NamedTuple):
    """A product, and for the report why each faster one was passed over."""

    product: KernelProduct
    notes: tuple[str, ...] = ()


def workspace_bytes(model: Survey) -> int:
    """Find the most that any product for this model takes. Which one works is known only once it has been tried."""
    return max(product.workspace_bytes(model) for product in PRODUCTS if product.supports(model))


def select_product(model: Survey, spare_bytes: int) -> Choice:
    """Choose the fastest product that serves the model, can be loaded in `spare_bytes`, and works on its device."""
    chosen, reasons = PRODUCTS[-1], {}
    for product in PRODUCTS[:-1]:
        if product.supports(model) and product.setup_bytes() <= spare_bytes:
            if (reason := failure(product, _trial_for(model))) is None:
                chosen = product
                break
            reasons[product.name] = reason
    instead = f"on {model.device}, so products are by {chosen.name}"
    return Choice(chosen, tuple(f"{name} does not work {instead} ({reason})." for name, reason in reasons.items()))


def agreed(choice: Choice, ranks: Ranks) -> Choice:
    """Keep a choice only if every rank has made it. Each product divides the matrix among the ranks in its own way."""
    if ranks.size == 1:
        return choice
    ranks.all_reduce_(votes := torch.tensor([int(each is choice.product) for each in PRODUCTS], device="cpu"))
    if int(votes.max()) == ranks.size:
        return choice
    names = " and ".join(each.name for each, count in zip(PRODUCTS, votes, strict=True) if count)
    return Choice(PRODUCTS[-1], (*choice.notes, f"The ranks chose {names}, so products are by {PRODUCTS[-1].name}."))


def _trial_for(model: Survey) -> Trial:
    assert model.smoothness is not None
    dtype = torch.float64 if model.itemsize == 8 else torch.float32
    trial = Trial(model.device, dtype, model.smoothness, model.features, model.vectors, not model.predicting)
    return trial._replace(points=min(trial.points, max(16, model.points)))  # It is not to outgrow the model's budget.
