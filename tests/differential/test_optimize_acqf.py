import functools
import inspect

import botorch.optim
import numpy as np
import pytest
import torch
from botorch import acquisition
from botorch.generation import gen_candidates_scipy, gen_candidates_torch
from botorch.models import SingleTaskGP
from botorch.optim.initializers import gen_batch_initial_conditions

import safefit
from tests.differential.calls import compare, drawn, seeds_for
from tests.support import zoo

tensor = functools.partial(torch.tensor, dtype=torch.float64)
BOUNDS = tensor([[0, 0], [1, 1]])
BELOW_THE_DIAGONAL = torch.tensor([0, 1]), tensor([-1, -1]), -1.0


def bowl(X):
    return -(X - 0.3).square().sum((-1, -2))


class Bowl(acquisition.AcquisitionFunction):
    """It counts its calls, and shifts a little with each, so an extra one shows."""

    def __init__(self):
        super().__init__(None)
        self.X_pending, self.calls = None, 0

    def forward(self, X):
        self.calls += 1
        return bowl(X) + 1e-9 * self.calls


class InNumpy(Bowl):
    def forward(self, X):
        return torch.as_tensor(-np.square(X.numpy() - 0.3).sum((-1, -2)))


class Fenced(Bowl):
    def forward(self, X):
        if (X.sum(-1) > 1.001).any():
            raise ArithmeticError("outside the domain")
        return bowl(X)


def improvement():
    return acquisition.qLogExpectedImprovement(SingleTaskGP(*zoo.data(8)), 1.0)


def starts(q, num_restarts, **_):
    return 0.4 * torch.rand(num_restarts, q, 2, dtype=torch.float64)


QUICK = {"maxiter": 3, "n_burnin": 10, "n_thinning": 1}
# Each makes the function, and gives the arguments that it needs.
FUNCTIONS = [
    lambda: (Bowl(), {}),
    lambda: (bowl, {}),
    lambda: (improvement(), {}),
    lambda: (InNumpy(), {"options": QUICK | {"with_grad": False}}),
    lambda: (Fenced(), {"inequality_constraints": [BELOW_THE_DIAGONAL]}),
    lambda: (functools.partial(lambda function, X: function(X), improvement()), {}),
    lambda: (Bowl().forward, {}),
]
VALID = {
    "bounds": [BOUNDS.float(), BOUNDS / 2],
    "q": [2],
    "num_restarts": [1, 3],
    "raw_samples": [5, 9],
    "options": [QUICK | {"batch_limit": 1}, QUICK | {"init_batch_limit": 2}, QUICK | {"seed": 3}],
    "inequality_constraints": [[], [BELOW_THE_DIAGONAL]],
    "equality_constraints": [[(torch.tensor([0, 1]), tensor([1, 1]), 0.5)]],
    "nonlinear_inequality_constraints": [None, None, [(lambda x: 1 - x.square().sum(), True)]],
    "fixed_features": [{}, {0: 0.1}, {-1: 0.2}, {0: 0.1, 1: 0.2}],
    "post_processing_func": [lambda X: (4 * X).floor() / 4],
    "batch_initial_conditions": [
        tensor([[[0.1, 0.2]]]),
        tensor([[0.1, 0.2]]),
        tensor([[[0.1, 0.2]], [[0.4, 0.1]]] * 2),
    ],
    "return_best_only": [False],
    "gen_candidates": [gen_candidates_scipy, gen_candidates_torch],
    "sequential": [True],
    "acq_function_sequence": [None],
    "ic_generator": [starts, gen_batch_initial_conditions],
    "timeout_sec": [1e6],
    "return_acq_values": [False],
    "return_full_tree": [True],
    "retry_on_optimization_warning": [False],
    "fixed_X_fantasies": [None],
}
INVALID = {
    "acq_function": [None, 3, lambda X: X.sum(), lambda X: None, lambda: 0],
    "bounds": [None, BOUNDS.tolist(), BOUNDS.numpy(), BOUNDS[0], BOUNDS.flip(0), BOUNDS.long(), BOUNDS * torch.inf],
    "q": [0, -1, 1.5, "2", None],
    "num_restarts": [0, -1, 99, None, 2.0],
    "raw_samples": [None, 0, -1, "many"],
    "options": [3, "fast", [("maxiter", 3)], {"batch_limit": 0}, {"init_batch_limit": -1}, {"method": "guess"}],
    "inequality_constraints": [[(torch.tensor([0]), tensor([1]), 5.0)], [None]],
    "fixed_features": [{7: 0.1}, {0: "a"}, [0]],
    "batch_initial_conditions": [tensor([0.1, 0.2]), tensor([[[0.1, 0.2, 0.3]]]), [[0.1, 0.2]]],
    "acq_function_sequence": [[], [bowl], 3],
    "gen_candidates": ["scipy"],
    "ic_generator": ["sobol"],
    "restarts": [3],
}
INVALID["bounds"] += [tensor([[0, 1]] * 3), tensor([[0] * 3, [1] * 3])]


def call_of(optimize, seed):
    def call():
        torch.manual_seed(seed)
        function, needed = FUNCTIONS[seed // 2 % len(FUNCTIONS)]()
        arguments = {"acq_function": function, "bounds": BOUNDS, "q": 1, "num_restarts": 2, "raw_samples": 4}
        arguments |= {"options": QUICK} | needed | drawn(seed, VALID, INVALID, share=0.04 if seed % 2 else 0.2)
        if seed % 20 == 0:
            arguments |= {"q": 2, "sequential": True, "acq_function_sequence": [Bowl(), improvement()]}
        by_position = [arguments.pop(name) for name in list(arguments)[: seed % 7]]
        return optimize(*by_position, **arguments), torch.rand(1)  # The generator is left in the same state, too.

    return call


def test_the_tables_cover_the_signature():
    assert set(inspect.signature(botorch.optim.optimize_acqf).parameters) - {*VALID, *INVALID} == {"ic_gen_kwargs"}


@pytest.mark.parametrize("seed", seeds_for(INVALID))
def test_a_generated_call_ends_as_upstreams(seed):
    ours = functools.partial(safefit.optimize_acqf, memory_limit="1GiB" if seed % 3 == 0 else None)
    same = functools.partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12, equal_nan=True)
    compare(call_of(ours, seed), call_of(botorch.optim.optimize_acqf, seed), same)
