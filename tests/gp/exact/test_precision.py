"""TF32 and bfloat16 are for the user's networks, and not for factorisations."""

import contextlib
import threading

import gpytorch
import pytest
import torch

import safefit
from safefit._torch.precision import full_precision
from tests.support import exact, zoo

HAS_BACKEND_SETTINGS = hasattr(torch.backends, "fp32_precision")
OLD_WAYS = {
    "nothing": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
}
NEW_WAYS = {
    "for all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "for cuBLAS": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "for oneDNN": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
}
WAYS = OLD_WAYS | (NEW_WAYS if HAS_BACKEND_SETTINGS else {})


@pytest.fixture(autouse=True)
def _default_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    if HAS_BACKEND_SETTINGS:
        for holder in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            holder.fp32_precision = "none"


def by_backend():
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul) if HAS_BACKEND_SETTINGS else ()
    return [backend.fp32_precision for backend in backends]


def setting():
    """What can be read. torch refuses the old questions once the new settings have been used."""
    answers = by_backend()
    for question in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        with contextlib.suppress(RuntimeError):
            answers.append(question())
    return answers


FULL = ["ieee"] * len(by_backend()) + ["highest", False]


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_the_setting_is_off_inside_and_as_it_was_afterwards(first, second):
    WAYS[first](), WAYS[second]()
    before = setting()
    with contextlib.suppress(KeyError), full_precision():
        with full_precision():
            pass
        assert setting() == FULL
        raise KeyError
    assert setting() == before


@pytest.mark.skipif(not HAS_BACKEND_SETTINGS, reason="this torch has one setting")
def test_a_setting_that_was_inherited_still_is():
    torch.backends.fp32_precision = "tf32"
    with full_precision():
        pass
    torch.backends.fp32_precision = "ieee"
    assert by_backend() == ["ieee", "ieee"]


def test_the_last_thread_to_leave_puts_it_back():
    WAYS["high"]()
    before, has_entered, may_leave = setting(), threading.Event(), threading.Event()

    @full_precision()
    def other():
        has_entered.set()
        may_leave.wait()

    with full_precision():
        (thread := threading.Thread(target=other)).start()
        has_entered.wait()
    inside = setting()
    may_leave.set()
    thread.join()
    assert (inside, setting()) == (FULL, before)


@pytest.mark.parametrize("is_iterative", [False, True], ids=["Cholesky", "CG"])
def test_no_product_of_a_fit_or_a_solve_follows_the_setting(is_iterative, simulated, small_tiles):
    _, mll = zoo.plain(*(each.to("simulated") for each in zoo.data(50, dtype=torch.float32)))
    WAYS[list(WAYS)[-2 if HAS_BACKEND_SETTINGS else -1]]()
    before, seen = setting(), []

    def record(operation, args, kwargs):
        if operation.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            seen.append(setting())

    with gpytorch.settings.fast_computations(log_prob=is_iterative), gpytorch.settings.max_cholesky_size(10):
        assert ("CG" in safefit.plan(mll).strategy) == is_iterative
        steps = safefit.train_steps(mll, torch.optim.SGD(mll.parameters(), lr=0), 2)
        next(steps)
        assert setting() == before
        simulated.hook = record
        list(steps)
    assert len(seen) > 10
    assert all(each == FULL for each in seen)
    assert setting() == before


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_on_a_card_the_loss_is_the_same_with_tf32_allowed():
    model, mll = zoo.plain(*(each.cuda() for each in zoo.data(6000, dtype=torch.float32)))
    model.likelihood.noise = 0.01
    with gpytorch.settings.fast_computations(log_prob=False):
        expected = exact.by_safefit(mll)
        WAYS["high"]()
        torch.testing.assert_close(exact.by_safefit(mll), expected, rtol=1e-5, atol=1e-6)
    assert "lean Cholesky" in safefit.report(mll).strategy
