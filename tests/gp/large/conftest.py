import pytest

from safefit._gp.kernels import sizing
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.optimizers import select
from safefit._gp.optimizers.large import optimizer, subsample, surface
from safefit._gp.optimizers.newton.small import SmallNewton
from safefit._gp.solvers import dense


@pytest.fixture
def as_if_large(monkeypatch):
    """Sends small problems to the solvers and through samples of 40 rows."""
    monkeypatch.setattr(select, "OPTIMIZERS", [each for each in select.OPTIMIZERS if not issubclass(each, SmallNewton)])
    for route in dense.LEAN_FROM:
        monkeypatch.setitem(dense.LEAN_FROM, route, 0)
    monkeypatch.setattr(dense, "_LEAN_FROM_ON_ACCELERATOR", 0)
    monkeypatch.setattr(optimizer, "_FEWEST_ROWS", 0)
    for name, value in (("_FEWEST_ROWS", 40), ("_FEWEST_POINTS", 20), ("_ROWS_PER_DIRECTION", 1)):
        monkeypatch.setattr(subsample, name, value)


@pytest.fixture
def uneven_tiles(monkeypatch):
    monkeypatch.setattr(sizing, "tilings", lambda model: [Tiling(23, 17)])


@pytest.fixture
def evaluations(monkeypatch):
    """The rows of each evaluation of a loss and its derivatives."""

    def counted(self, point):
        found.append(self.rows)
        return loss(self, point)

    loss, found = surface.SolverSurface.loss, []
    monkeypatch.setattr(surface.SolverSurface, "loss", counted)
    return found
