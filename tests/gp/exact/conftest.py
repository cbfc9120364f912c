import pytest

from safefit._gp.exact import choice, planning
from safefit._gp.exact.tiles import Tiling


@pytest.fixture
def small_tiles(monkeypatch):
    """Sends the smallest problems to safefit's engines, in tiles that do not divide them."""
    monkeypatch.setattr(planning, "_LEAN_FROM", dict.fromkeys(planning._LEAN_FROM, 0))
    monkeypatch.setattr(planning, "_LEAN_FROM_ON_ACCELERATOR", 0)
    monkeypatch.setattr(choice, "SMALL", 0)
    monkeypatch.setattr(planning, "_tilings", lambda model: [Tiling(23, 17)])
