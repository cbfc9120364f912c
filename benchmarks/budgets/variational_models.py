"""The variational GPs that GPyTorch and BoTorch ship or document, each built from a Shape."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from botorch.models import SingleTaskVariationalGP
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import deep_gps
from gpytorch.models.deep_gps import dspp
from torch import Tensor

from benchmarks.budgets.kernels import EVERY
from benchmarks.budgets.shapes import Built, Kind, Shape

_CHOLESKY, _WHITENED = variational.CholeskyVariationalDistribution, variational.VariationalStrategy


class _Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, strategy: Callable[[Any], Any], kernel: Any, batch: tuple[int, ...] = ()) -> None:
        super().__init__(strategy(self))
        self.mean, self.kernel = means.ConstantMean(batch_shape=torch.Size(batch)), kernel

    def forward(self, x: Tensor) -> Any:
        return MultivariateNormal(self.mean(x), self.kernel(x))


class _Layer(deep_gps.DeepGPLayer):
    def __init__(self, inputs: int, outputs: int | None, inducing: int) -> None:
        batch = torch.Size([outputs] if outputs else [])
        strategy = _WHITENED(self, torch.randn(*batch, inducing, inputs), _CHOLESKY(inducing, batch_shape=batch))
        super().__init__(strategy, inputs, outputs)
        self.mean = means.ConstantMean(batch_shape=batch)
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(1.5, batch_shape=batch), batch_shape=batch)

    def forward(self, x: Tensor) -> Any:
        return MultivariateNormal(self.mean(x), self.kernel(x))


class _SigmaLayer(_Layer, dspp.DSPPLayer):
    pass


class Deep(deep_gps.DeepGP):
    def __init__(self, widths: list[int], inducing: int, layer: type[_Layer] = _Layer) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*map(layer, widths, [*widths[1:], None], [inducing] * len(widths)))
        self.likelihood = likelihoods.GaussianLikelihood()

    def forward(self, x: Tensor) -> Any:
        return self.layers(x)


class _AfterNetwork(torch.nn.Sequential):
    def __init__(self, columns: int, gp: Any) -> None:
        super().__init__(
            torch.nn.Linear(columns, 1000), torch.nn.ReLU(), torch.nn.Linear(1000, 2), torch.nn.Sigmoid(), gp
        )


def _with_elbo(shape: Shape, model: Any, likelihood: Any, X: Tensor, y: Tensor) -> Built:
    mll = mlls.VariationalELBO(likelihood, model, len(X)).to(X)
    return Built(model, mll, lambda rows: (shape.inputs(rows),), (X, y))


def _single(
    strategy: Any, q: Any = _CHOLESKY, likelihood: Any = likelihoods.GaussianLikelihood
) -> Callable[..., Built]:
    def build(shape: Shape, X: Tensor, Y: Tensor) -> Built:
        points = shape.inputs(shape.inducing)
        model = _Sparse(lambda gp: strategy(gp, points, q(len(points))), EVERY["matern 1/2"](shape.columns))
        y = (Y[:, 0] > 0).to(Y) if likelihood is likelihoods.BernoulliLikelihood else Y[:, 0]
        return _with_elbo(shape, model, likelihood(), X, y)

    return build


def _orthogonal(gp: Any, points: Tensor, q: Any) -> Any:
    covariance = _WHITENED(gp, points[:30].flip(-1), _CHOLESKY(30))
    return variational.OrthogonallyDecoupledVariationalStrategy(covariance, points, q)


def _on_a_grid(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    side = int(shape.inducing**0.5)
    kind = variational.GridInterpolationVariationalStrategy
    model = _Sparse(lambda gp: kind(gp, side, [(0, 1)] * 2, _CHOLESKY(side**2)), kernels.MaternKernel(0.5))
    return _with_elbo(shape, model, likelihoods.GaussianLikelihood(), X, Y[:, 0])


def _latents(shape: Shape, count: int, mixing: Callable[[Any], Any]) -> Any:
    q = _CHOLESKY(shape.inducing, batch_shape=(batch := torch.Size([count])))
    kernel = kernels.MaternKernel(0.5, batch_shape=batch)
    return _Sparse(lambda gp: mixing(_WHITENED(gp, shape.inputs(shape.inducing), q)), kernel, (count,))


def _coregionalised(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    model = _latents(shape, 3, lambda latents: variational.LMCVariationalStrategy(latents, shape.outputs, 3))
    return _with_elbo(shape, model, likelihoods.MultitaskGaussianLikelihood(shape.outputs), X, Y)


def _softmax(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    kind = variational.IndependentMultitaskVariationalStrategy
    model = _latents(shape, shape.outputs, lambda latents: kind(latents, shape.outputs))
    return _with_elbo(shape, model, likelihoods.SoftmaxLikelihood(shape.outputs, 100), X, Y.argmax(-1))


def _botorch(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    kernel = EVERY["matern 1/2"](shape.columns)
    model = SingleTaskVariationalGP(X, Y, covar_module=kernel, inducing_points=shape.inputs(shape.inducing))
    return _with_elbo(shape, model.model, model.likelihood, X, Y[:, 0])._replace(model=model)


def _with_network(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    points = torch.rand(shape.inducing, 2)
    gp = _Sparse(lambda gp: _WHITENED(gp, points, _CHOLESKY(len(points))), kernels.MaternKernel(0.5))
    model = _AfterNetwork(shape.columns, gp).to(X)
    return _with_elbo(shape, gp, likelihoods.GaussianLikelihood(), X, Y[:, 0])._replace(model=model, network=model)


def _deep(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    built = _with_elbo(shape, model := Deep([shape.columns, 4, 3], shape.inducing), model.likelihood, X, Y[:, 0])
    return built._replace(mll=mlls.DeepApproximateMLL(built.mll))


def _sigma_points(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    model = Deep([shape.columns, 4], shape.inducing, _SigmaLayer).to(X)
    built = _with_elbo(shape, model, model.likelihood, X, Y[:, 0])
    return built._replace(mll=mlls.DeepApproximateMLL(built.mll))


BOTORCH = {"variational": Kind(_botorch, 8000, 100, inducing=1000)}
PLAIN = {
    "whitened": Kind(_single(_WHITENED), 8000, 200, inducing=1200),
    "unwhitened": Kind(_single(variational.UnwhitenedVariationalStrategy), 3000, 50, inducing=700),
    "mean field": Kind(_single(_WHITENED, variational.MeanFieldVariationalDistribution), 8000, inducing=1200),
    "natural": Kind(_single(_WHITENED, variational.NaturalVariationalDistribution), 4000, 50, inducing=700),
    "point mass": Kind(_single(_WHITENED, variational.DeltaVariationalDistribution), 8000, 50, inducing=1200),
    "batch decoupled": Kind(_single(variational.BatchDecoupledVariationalStrategy), 3000, 50, inducing=500),
    "orthogonal": Kind(_single(_orthogonal, variational.DeltaVariationalDistribution), 1500, 50, inducing=700),
    "grid": Kind(_on_a_grid, 4000, 2, inducing=600),
    "classifier": Kind(_single(_WHITENED, likelihood=likelihoods.BernoulliLikelihood), 8000, 50, inducing=800),
    "student t": Kind(_single(_WHITENED, likelihood=likelihoods.StudentTLikelihood), 8000, 50, inducing=800),
    "softmax": Kind(_softmax, 3000, 20, outputs=10, inducing=200),
    "coregionalised": Kind(_coregionalised, 2000, 20, outputs=10, inducing=400),
    "network": Kind(_with_network, 8000, inducing=300),
    "deep": Kind(_deep, 250, 20, inducing=200),
    "sigma points": Kind(_sigma_points, 1000, 20, inducing=300),
}
