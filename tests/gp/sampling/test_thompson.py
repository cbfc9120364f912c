import pickle

import pytest
import torch
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.generation import sampling as upstream
from botorch.models import GenericDeterministicModel, ModelListGP, SingleTaskGP

import safefit
from tests.gp.sampling.test_sample import in_linear_time, in_tiles
from tests.support import zoo

X, Y = zoo.data(5, outputs=2)
CANDIDATES = zoo.data(12, seed=3)[0]
WEIGHTS = torch.tensor([1.0, -2.0], dtype=X.dtype)


def one(column=0, shift=0.0):
    return SingleTaskGP(X, Y[:, column : column + 1] + shift)


CASES = {
    "default": ("MaxPosteriorSampling", lambda: {"model": one()}),
    "without replacement": ("MaxPosteriorSampling", lambda: {"model": one(), "replacement": False}),
    "objective": (
        "MaxPosteriorSampling",
        lambda: {"model": SingleTaskGP(X, Y), "objective": LinearMCObjective(WEIGHTS)},
    ),
    "transform": (
        "MaxPosteriorSampling",
        lambda: {"model": ModelListGP(one(), one(1)), "posterior_transform": ScalarizedPosteriorTransform(WEIGHTS)},
    ),
    "constrained": (
        "ConstrainedMaxPosteriorSampling",
        lambda: {"model": one(), "constraint_model": ModelListGP(one(1, -1.2), one(0, -1.5))},
    ),
    "no GP": ("MaxPosteriorSampling", lambda: {"model": GenericDeterministicModel(lambda x: x[..., :1])}),
}


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_with_the_same_seed_it_picks_upstreams_points(case, is_tiled, monkeypatch):
    name, arguments = CASES[case]
    if is_tiled:
        in_tiles(monkeypatch)
    picks = []
    for home in (safefit, upstream):
        strategy = getattr(home, name)(**arguments())
        torch.manual_seed(1)
        picks.append(strategy(CANDIDATES, 8, observation_noise=True))
    assert torch.equal(*picks)
    assert len(picks[0].unique(dim=0)) > 1 or case == "no GP"


def test_picks_are_on_the_candidates_device_with_their_batch_and_their_gradient(device):
    candidates = CANDIDATES.view(2, 6, 2).to(device).requires_grad_()
    picks = safefit.MaxPosteriorSampling(one().to(device))(candidates, num_samples=3)
    assert (picks.shape, picks.device, picks.requires_grad) == ((2, 3, 2), candidates.device, True)


def test_several_models_fall_back_with_one_warning(monkeypatch):
    in_linear_time(monkeypatch, "pathwise")
    name, arguments = CASES["constrained"]
    with pytest.warns(safefit.FallbackWarning) as caught:
        assert getattr(safefit, name)(**arguments())(CANDIDATES, 2).shape == (2, 2)
    assert sum(each.category is safefit.FallbackWarning for each in caught) == 1


def test_the_limit_holds_is_checked_at_once_and_is_pickled():
    with pytest.raises(ValueError, match="not an amount"):
        safefit.MaxPosteriorSampling(one(), memory_limit="lots")
    stored = pickle.dumps(safefit.ConstrainedMaxPosteriorSampling(one(), one(1), memory_limit="10K"))
    assert b"safefit._" not in stored
    strategy = pickle.loads(stored)
    assert isinstance(strategy, safefit.MaxPosteriorSampling)
    with pytest.raises(safefit.MemoryBudgetError):
        strategy(CANDIDATES)
