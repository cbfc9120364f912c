"""The discrete, mixed and listed searches end as BoTorch's do, with room and without."""

import functools
import inspect

import botorch.optim
import botorch.optim.optimize_mixed
import pytest
import torch
from botorch.exceptions import OptimizationWarning

import safefit
from safefit._gp.acquisition import discrete
from safefit._torch.peaks import peak_of
from tests.differential.calls import compare, drawn, seeds_for
from tests.differential.test_optimize_acqf import Bowl
from tests.gp.acquisition.cases import BOUNDS, build, data, function_of

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"maxiter": 3}
LEVELS = [{2: 0.0}, {2: 1.0}]
CALLS = {
    "optimize_acqf": lambda f: (f(), BOUNDS, 2, 3, 40, QUICK),
    "optimize_acqf_discrete": lambda f: (f(), 3, data(200)[0]),
    "optimize_acqf_mixed": lambda f: (f(), BOUNDS, 2, 2, LEVELS, 40, QUICK),
    "optimize_acqf_list": lambda f: ([f(), f()], BOUNDS, 2, 40, QUICK),
    "optimize_acqf_mixed_alternating": lambda f: (
        *(f(), BOUNDS, {2: [0.0, 0.5, 1.0]}, None),
        *({"maxiter_init": 2, "maxiter_continuous": 2, "maxiter_alternating": 2}, 2, 40, 2),
    ),
}


def upstream(name):
    return getattr(botorch.optim.optimize_mixed if name.endswith("alternating") else botorch.optim.optimize, name)


def searched(optimize, name, **options):
    model = build("default")
    return optimize(*CALLS[name](lambda: function_of("qLogNEI", model)), **options), torch.rand(1)


@pytest.mark.parametrize("name", CALLS)
def test_the_signature_is_upstreams_and_a_limit(name):
    ours, theirs = (list(inspect.signature(f).parameters.values()) for f in (getattr(safefit, name), upstream(name)))
    assert [each for each in ours if each.name != "memory_limit"] == theirs
    assert len(ours) == len(theirs) + 1


@pytest.mark.parametrize("name", CALLS)
def test_the_same_seed_gives_upstreams_candidates_at_any_limit(name):
    if name.endswith("alternating") and "cat_dims" not in inspect.signature(upstream(name)).parameters:
        pytest.skip("This BoTorch lists its discrete features in another way.")
    expected, found = searched(upstream(name), name), []
    torch.testing.assert_close(searched(getattr(safefit, name), name), expected, rtol=1e-5, atol=1e-6)
    arguments = CALLS[name](lambda: function_of("qLogNEI", build("default")))
    peak = peak_of(lambda: found.append(getattr(safefit, name)(*arguments, memory_limit="1MiB")))
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-6)
    assert peak < 2**20


def test_they_can_be_assigned_over_upstreams_names(monkeypatch):
    def listed(optimize):
        functions = [function_of("qLogEI", build("default")) for _ in range(2)]
        return optimize(functions, BOUNDS, 2, 8, QUICK, fixed_features_list=LEVELS)

    expected = listed(botorch.optim.optimize.optimize_acqf_list)
    for name in ("optimize_acqf", "optimize_acqf_mixed", "optimize_acqf_list"):
        monkeypatch.setattr(botorch.optim.optimize, name, getattr(safefit, name))
    torch.testing.assert_close(listed(botorch.optim.optimize.optimize_acqf_list), expected, rtol=1e-5, atol=1e-6)


GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 6, dtype=torch.float64)] * 2)


class Terraced(Bowl):
    """It has ties, and is lower near its pending points."""

    def forward(self, X):
        values = -(4 * (X - 0.3).abs().sum((-1, -2))).floor()
        return values if self.X_pending is None else values - (torch.cdist(X[:, 0], self.X_pending) < 0.1).sum(-1)


class Undefined(Terraced):
    def forward(self, X):
        return super().forward(X).masked_fill(X[:, 0, 0] > 0.7, torch.nan)


def _pending():
    function = Terraced()
    function.set_X_pending(GRID[7:9])
    return function


VALID = {
    "acq_function": [Undefined, _pending],
    "q": [2, 5, 40],
    "choices": [GRID[:1], GRID.float(), GRID.repeat(2, 1), GRID.mT.contiguous().mT],
    "max_batch_size": [1, 7],
    "unique": [False],
    "return_acq_values": [False],
    "X_avoid": [GRID[5:20], GRID[:0], GRID[:1], GRID[7]],
    "inequality_constraints": [[], [(torch.tensor([0, 1]), torch.tensor([1.0, -1.0]), 0.3)]],
}
INVALID = {
    "acq_function": [lambda: None, lambda: functools.partial(torch.sum, dim=(-1, -2))],
    "q": [0, None, 1.5],
    "choices": [GRID[:0], GRID[0], GRID.tolist(), GRID.numpy(), None],
    "max_batch_size": [0, None],
    "X_avoid": [GRID, GRID[:, :1].repeat(1, 3), [[0.0, 0.0]]],
    "inequality_constraints": [[(torch.tensor([0]), torch.tensor([1.0]), 5.0)], [None]],
    "batch_size": [3],
}


@pytest.mark.parametrize("seed", seeds_for(INVALID, rounds=2))
def test_a_generated_discrete_call_ends_as_upstreams(seed, monkeypatch):
    monkeypatch.setattr(discrete, "_WORKSPACE", 160 if seed % 3 else 2**20)

    def call_of(optimize):
        arguments = {"acq_function": Terraced, "q": 1, "choices": GRID} | drawn(seed, VALID, INVALID, share=0.4)
        function = arguments["acq_function"] = arguments["acq_function"]()
        return lambda: (optimize(**arguments), getattr(function, "X_pending", None))

    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    compare(call_of(safefit.optimize_acqf_discrete), call_of(upstream("optimize_acqf_discrete")), same)


def test_too_few_choices_give_upstreams_warning():
    with pytest.warns(OptimizationWarning, match="only 2 possible choices remain") as caught:
        assert len(safefit.optimize_acqf_discrete(Terraced(), 3, GRID[:2])[0]) == 2
    assert caught[0].filename == __file__


def test_a_choice_takes_one_byte():
    def growth(optimize):
        tables = [data(rows)[0].repeat(1, 8) for rows in (10_000, 30_000)]
        fewer, more = (peak_of(functools.partial(optimize, Bowl(), 2, rows, X_avoid=rows[:20])) for rows in tables)
        return (more - fewer) / 20_000

    assert growth(safefit.optimize_acqf_discrete) < 2
    assert growth(upstream("optimize_acqf_discrete")) > 8 * 24
