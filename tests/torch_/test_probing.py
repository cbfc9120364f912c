import pytest
import torch

from safefit import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import GIB, MIB
from safefit._torch.accelerator import pool_of
from safefit._torch.peaks import CeilingReached, Tracker, peak_of
from safefit._torch.probing import Probe

DEVICE, LIMIT = "simulated", 4 * MIB


def numbers(count):
    return torch.ones(int(count), device=DEVICE)


def in_two_phases(size):
    numbers(200_000)
    return numbers(size).unsqueeze(-1) * numbers(size)


WORK = {
    "linear": lambda size: numbers(1000 * size).exp(),
    "quadratic": lambda size: numbers(20 * size**2).exp(),
    "cubic": lambda size: numbers(size**3).exp(),
    "exponential": lambda size: numbers(2 ** min(size, 40)).exp(),
    "hidden by an earlier phase": in_two_phases,
    "with a jump": lambda size: numbers(1000 * size if size < 50 else 100_000 * size),
    "backward": lambda size: numbers(500 * size).requires_grad_().exp().sin().sum().backward(),
}


def probe(limit=LIMIT):
    return Probe(pool_of(torch.device(DEVICE, 0)), limit)


@pytest.mark.parametrize("name", WORK)
def test_the_largest_size_fits_and_is_not_far_from_the_largest_that_does(name, simulated):
    start, found = simulated.live, probe().most(WORK[name], 10**6)
    WORK[name](found.size)
    assert max(found.bytes, simulated.peak - start) <= LIMIT
    with pytest.raises(MemoryBudgetError):
        probe().peak(lambda: WORK[name](2 * found.size))
    assert simulated.peak - start <= LIMIT


@pytest.mark.parametrize(("name", "size"), [("linear", 2000), ("quadratic", 400), ("exponential", 22)])
def test_a_refusal_comes_before_the_limit_with_a_figure_that_suffices(name, size, simulated):
    start, steep = simulated.live, name == "exponential"
    with pytest.raises(MemoryBudgetError) as refusal:
        probe().require(WORK[name], size, steep=steep)
    assert simulated.peak - start <= LIMIT < refusal.value.needed
    assert probe(refusal.value.needed).require(WORK[name], size, steep=steep) >= peak_of(lambda: WORK[name](size))


def test_work_far_under_the_limit_is_tried_once():
    sizes = []
    assert Probe(HOST, GIB).most(lambda size: sizes.append(size) or torch.ones(size), 100).size == 100
    assert sizes == [1]


def test_what_a_trial_keeps_counts_in_the_next(simulated):
    measuring, kept = probe(), []
    measuring.peak(lambda: kept.append(numbers(MIB / 4)))
    assert measuring.peak(lambda: numbers(MIB / 4)) == 2 * MIB


OPERATIONS = {
    "broadcast": lambda x: x * x.mT,
    "product": lambda x: x @ x.mT,
    "batched product": lambda x: x[None] @ x.mT[None],
    "repeat": lambda x: x.repeat(1, 600),
    "copy of an expansion": lambda x: x.expand(600, 600).contiguous(),
    "cat": lambda x: torch.cat([x] * 600),
    "diagonal": lambda x: torch.diag_embed(x[:, 0]),
    "index": lambda x: x.expand(600, 600)[torch.arange(600)],
    "distances": lambda x: torch.cdist(x, x, p=1),
    "identity": lambda x: torch.eye(600),
    "zeros": lambda x: x.new_zeros(600, 600),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_stopped_before_it_allocates(name):
    x = torch.ones(600, 1)
    with pytest.raises(CeilingReached) as stop, Tracker(MIB) as tracker:
        OPERATIONS[name](x)
    assert tracker.peak < MIB / 10
    assert stop.value.pending >= OPERATIONS[name](x).nbytes
