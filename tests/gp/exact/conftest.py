import pytest

from safefit._gp.kernels import sizing
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.solvers import dense


@pytest.fixture
def small_tiles(monkeypatch):
    """Sends the smallest problems to safefit's engines, in tiles that do not divide them."""
    for route in dense.LEAN_FROM:
        monkeypatch.setitem(dense.LEAN_FROM, route, 0)
    monkeypatch.setattr(dense, "_LEAN_FROM_ON_ACCELERATOR", 0)
    monkeypatch.setattr(sizing, "tilings", lambda model: [Tiling(23, 17)])
