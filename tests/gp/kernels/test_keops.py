"""Each formula takes KeOps some seconds to compile, so few are tried on the CPU."""

import pytest
import torch

from safefit._gp.kernels.products import fused
from safefit._gp.kernels.products.check import Trial, failure
from safefit._gp.kernels.products.keops import KeOpsProduct, _profile
from safefit._gp.kernels.stationary import RBF
from tests.gp.kernels import dense

pykeops = pytest.importorskip("pykeops")


def test_the_product_and_gradient_in_launches_and_shards(monkeypatch):
    for count, work in ((2, 2**40), (3, 2**14), (4, 1)):  # One width, so one formula for each.
        monkeypatch.setattr(fused, "_WORK", work)
        dense.assert_right(KeOpsProduct(), dense.problem(41, 2, count, torch.float32, 3000.0), 0.5, ranks=2)


def test_no_constant_is_rounded_to_float32():
    dense.assert_right(KeOpsProduct(), dense.problem(41, 2, 1, torch.float64), 2.5, with_gradient=False)


@pytest.mark.parametrize("smoothness", [RBF, 1.5, 2.5])
def test_the_other_formulas_on_plain_tensors(smoothness):
    distances = torch.linspace(0.01, 5, 50, dtype=torch.float64, requires_grad=True)
    expected = dense.correlations(torch.cat([distances.new_zeros(1), distances])[:, None], smoothness)[0, 1:]
    (by_distance,) = torch.autograd.grad(expected.sum(), distances)
    torch.testing.assert_close(_profile(distances.square(), smoothness), (expected, -by_distance / (2 * distances)))


def test_it_is_never_handed_a_device_that_it_has_no_back_end_for(simulated, monkeypatch):
    monkeypatch.setattr("pykeops.torch.LazyTensor", lambda *args, **kwargs: pytest.fail("it was handed a tensor"))
    assert "no GPU back end" in failure(KeOpsProduct(), Trial(torch.device("simulated", 0), points=16))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("smoothness", dense.SMOOTHNESSES)
def test_on_a_card(smoothness):
    if not pykeops.config.gpu_available:
        assert "no GPU back end" in failure(KeOpsProduct(), Trial(torch.device("cuda", 0)))
        pytest.skip("KeOps has no GPU back end")
    dense.assert_right(KeOpsProduct(), dense.problem(1500, 3, 11, torch.float32), smoothness, ranks=2, device="cuda")
