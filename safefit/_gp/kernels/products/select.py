"""The table of kernel products."""

from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.products.keops import KeOpsProduct
from safefit._gp.kernels.products.numba import NumbaProduct
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.sizing import Survey

# The fastest first. The last serves any model.
PRODUCTS: tuple[KernelProduct, ...] = (KeOpsProduct(), NumbaProduct(), TiledProduct())


def workspace_bytes(model: Survey) -> int:
    """Find the most that any product for this model takes. Which one works is known only once it has been tried."""
    return max(product.workspace_bytes(model) for product in PRODUCTS if product.supports(model))


def select_product(model: Survey, spare_bytes: int) -> KernelProduct:
    """Choose the fastest product that serves the model, can be loaded in `spare_bytes`, and works on its device."""
    usable = (product for product in PRODUCTS if product.supports(model) and product.setup_bytes() <= spare_bytes)
    return next(product for product in usable if product.failure(model.device) is None)
