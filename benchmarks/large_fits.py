"""A whole fit and its variances where no triangle fits, and what the preconditioner's correction saves there."""

import math
from typing import NamedTuple

import torch
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

import safefit
from benchmarks.exact import step_cost
from benchmarks.harness import MIB, Cost, Rows, fresh, measured
from benchmarks.problems import real_table

_TEST_POINTS = 1000


class _Result(NamedTuple):
    cost: Cost
    fit_seconds: float
    nll: float
    strategy: str


def rows() -> Rows:
    yield from without_a_triangle()
    yield from iterations()


def without_a_triangle(n: int = 8000, limit: int = 230) -> Rows:
    step = fresh(step_cost, "botorch", n // 2, 2)
    ours, exact = fresh(_fit_and_predict, n, limit * MIB), fresh(_fit_and_predict, n, None)
    if "matrix-free" not in ours.strategy or "Cholesky" not in exact.strategy:
        raise RuntimeError(f"The plans were {ours.strategy} and {exact.strategy}.")
    yield (
        f"`SingleTaskGP` fit on {n:,} wages and {_TEST_POINTS:,} variances, matrix-free inside {limit} MiB",
        f"{step.seconds:.3g} s for one loss and gradient at n = {n // 2:,}",
        f"{ours.cost}: as long as {ours.cost.seconds / step.seconds:.1f} of those, the fit {ours.fit_seconds:.3g} s. "
        f"NLL {ours.nll:.4f}; lean Cholesky: {exact.nll:.4f} ({exact.cost})",
    )


def iterations(n: int = 4000) -> Rows:
    for name, (plain, corrected) in fresh(_iterations, n).items():
        job = f"CG iterations to 1e-2 (and 1e-6), {name}, n = {n:,}"
        yield job, "not run", f"{corrected[0]} ({corrected[1]}); Nyström alone: {plain[0]} ({plain[1]})"


def _fit_and_predict(n: int, limit: int | None) -> _Result:
    X, y, test_X, test_y = real_table("wages", n)
    test_X, test_y = test_X[:_TEST_POINTS], test_y[:_TEST_POINTS]

    def fitted(count: int) -> SingleTaskGP:
        model = SingleTaskGP(X[:count], y[:count, None])
        safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), memory_limit=limit)
        return model

    safefit.predict(fitted(20), test_X[:2])  # The imports.
    with measured() as cost:
        report = safefit.report(model := fitted(n))
        prediction = safefit.predict(model, test_X, observation_noise=True, memory_limit=limit)
    normal = torch.distributions.Normal(prediction.mean[:, 0], prediction.variance[:, 0].sqrt())
    return _Result(cost, report.seconds, -float(normal.log_prob(test_y).mean()), report.strategy)


def _iterations(n: int) -> dict[str, list[list[int]]]:
    """Count for the residual, at fitted hyperparameters."""
    from gpytorch.kernels import MaternKernel, ScaleKernel

    from safefit._gp.exact.loss import noise_and_residual, systems_of
    from safefit._gp.kernels.prior import Prior, Route
    from safefit._gp.kernels.tiles import Tiling
    from safefit._gp.solvers.krylov import conjugate_gradients
    from safefit._gp.solvers.preconditioner import Preconditioner
    from safefit._gp.upstream.settings import preconditioner_rank

    def count(model: SingleTaskGP) -> list[list[int]]:
        mll = safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).train()
        with torch.no_grad():
            prior = Prior(model, model.train_inputs, Route.STATIONARY, Tiling(1024, 256))
            ((_, system),) = systems_of(prior, *noise_and_residual(mll, prior, (), {}))
        matrix = system.tiles.block(whole := slice(0, n), whole) + system.noise.diag_embed()

        def to_each_tolerance(root: Preconditioner) -> list[int]:
            def matmul(vectors: torch.Tensor) -> torch.Tensor:
                return root.whiten(matrix @ root.whiten_transposed(vectors))

            rhs = root.whiten(system.residual.unsqueeze(-1))
            return [len(conjugate_gradients(matmul, rhs, tolerance, 1000).squares) for tolerance in (1e-2, 1e-6)]

        return [to_each_tolerance(Preconditioner(system, preconditioner_rank(n), least)) for least in (math.inf, 0)]

    X, y, *_ = real_table("flights", n)
    rough = SingleTaskGP(*_rough_field(n), covar_module=ScaleKernel(MaternKernel(0.5)))
    return {"flights": count(SingleTaskGP(X, y[:, None])), "a rough 2-D field": count(rough)}


def _rough_field(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A draw from a GP with the exponential kernel, and a little noise."""
    torch.manual_seed(0)
    X = torch.rand(n, 2, dtype=torch.float64)
    covariance = torch.cdist(X, X).mul_(-5).exp_() + 0.01 * torch.eye(n)
    return X, torch.linalg.cholesky(covariance) @ torch.randn(n, 1, dtype=torch.float64)
