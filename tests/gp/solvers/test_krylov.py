import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from linear_operator.utils.errors import NanError

from safefit._gp.solvers.krylov import conjugate_gradients


@given(size=st.integers(1, 30), columns=st.integers(1, 4), group=st.integers(1, 2), scale=st.sampled_from([1e-9, 1e9]))
def test_solutions_and_quadrature_are_the_dense_ones(size, columns, group, scale):
    root = torch.randn(group, size, size + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    matrix = root @ root.mT / size + torch.eye(size)
    rhs = scale * torch.cat([root[..., :columns], torch.zeros(group, size, 1)], -1)

    iterates = conjugate_gradients(matrix.matmul, rhs, 1e-12, 200)

    torch.testing.assert_close(iterates.solution / scale, torch.linalg.solve(matrix, rhs / scale))
    values, vectors = torch.linalg.eigh(matrix)
    weights = (vectors.mT @ torch.nn.functional.normalize(rhs, dim=1, eps=1e-30)).square()
    torch.testing.assert_close(iterates.mean_logarithms(), (weights * values.log().unsqueeze(-1)).sum(1))


def test_it_reports_the_residual_that_it_stopped_at():
    matrix, rhs = torch.diag(torch.logspace(0, 4, 50, dtype=torch.float64))[None], torch.ones(1, 50, 1).double()
    iterates = conjugate_gradients(matrix.matmul, rhs, 1e-9, 3)
    assert len(iterates.squares) == 3
    assert iterates.error == pytest.approx(float((matrix @ iterates.solution - rhs).norm() / rhs.norm()))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_is_an_error(value):
    with pytest.raises(NanError):
        conjugate_gradients(lambda vectors: vectors * value, torch.ones(1, 5, 2), 0.01, 100)
