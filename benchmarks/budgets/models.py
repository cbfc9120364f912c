"""The models that GPyTorch and BoTorch ship or document, each built from a Shape."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import gpytorch
import torch
from botorch import models
from botorch.models import map_saas, transforms
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import deep_gps
from torch import Tensor

from benchmarks.budgets.kernels import EVERY, rbf


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    outputs: int
    inducing: int
    kernel: str

    def inputs(self, rows: int) -> Tensor:
        return torch.rand(rows, self.columns, dtype=torch.float64)

    def data(self) -> tuple[Tensor, Tensor]:
        X = self.inputs(self.rows)
        Y = torch.sin(X[:, :1] * torch.linspace(3, 6, self.outputs) + X[:, 1:2] * 2)
        Y = Y + 0.2 * torch.randn_like(Y)
        return X, (Y - Y.mean(0)) / Y.std(0)

    def covariance(self) -> Any:
        return EVERY[self.kernel](self.columns)


class Built(NamedTuple):
    """`points` makes so many test points. `batch` is the (X, y) of a model that holds no data."""

    model: Any
    mll: Any
    points: Callable[[int], tuple[Tensor, ...]]
    batch: tuple[Tensor, Tensor] | None = None


class _Exact(gpytorch.models.ExactGP):
    def __init__(self, X: Any, y: Tensor, kernel: Any, likelihood: Any = None, mean: Any = None) -> None:
        super().__init__(X, y, likelihood or likelihoods.GaussianLikelihood())
        self.mean, self.kernel, self.features = mean or means.ConstantMean(), kernel, torch.nn.Identity()

    def forward(self, x: Tensor) -> Any:
        mean = self.mean(x := self.features(x))
        is_multitask = not isinstance(self.mean, means.ConstantMean) or isinstance(self.mean, means.ConstantMeanGrad)
        return (MultitaskMultivariateNormal if is_multitask else MultivariateNormal)(mean, self.kernel(x))


class _Hadamard(gpytorch.models.ExactGP):
    def __init__(self, X: Tensor, tasks: Tensor, y: Tensor, kernel: Any) -> None:
        super().__init__((X, tasks), y, likelihoods.GaussianLikelihood())
        self.mean, self.kernel, self.task = means.ConstantMean(), kernel, kernels.IndexKernel(3, rank=1)

    def forward(self, x: Tensor, task: Tensor) -> Any:
        return MultivariateNormal(self.mean(x), self.kernel(x).mul(self.task(task)))


class _Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, strategy: Callable[[Any], Any], kernel: Any, batch: tuple[int, ...] = ()) -> None:
        super().__init__(strategy(self))
        self.mean, self.kernel = means.ConstantMean(batch_shape=torch.Size(batch)), kernel

    def forward(self, x: Tensor) -> Any:
        return MultivariateNormal(self.mean(x), self.kernel(x))


class _Layer(deep_gps.DeepGPLayer):
    def __init__(self, inputs: int, outputs: int | None, inducing: int) -> None:
        batch = torch.Size([outputs] if outputs else [])
        q = variational.CholeskyVariationalDistribution(inducing, batch_shape=batch)
        super().__init__(
            variational.VariationalStrategy(self, torch.randn(*batch, inducing, inputs), q), inputs, outputs
        )
        self.mean = means.ConstantMean(batch_shape=batch)
        self.kernel = kernels.ScaleKernel(kernels.RBFKernel(inputs, batch_shape=batch), batch_shape=batch)

    def forward(self, x: Tensor) -> Any:
        return MultivariateNormal(self.mean(x), self.kernel(x))


class Deep(deep_gps.DeepGP):
    def __init__(self, widths: list[int], inducing: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*map(_Layer, widths, [*widths[1:], None], [inducing] * len(widths)))
        self.likelihood = likelihoods.GaussianLikelihood()

    def forward(self, x: Tensor) -> Any:
        return self.layers(x)


def _built(shape: Shape, model: Any, mll: Any = mlls.ExactMarginalLogLikelihood, labels: bool = False) -> Built:
    model = model.double()
    points = (lambda rows: _labelled(shape.inputs(rows))) if labels else shape.inputs
    return Built(model, mll(model.likelihood, model), lambda rows: (points(rows),))


def _labelled(X: Tensor) -> Tensor:
    return torch.cat([X[:, :-1], (torch.arange(len(X)) % 3).unsqueeze(-1)], -1)


def _plain(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    return _built(shape, _Exact(X, Y[:, 0], shape.covariance()))


def _deep_kernel(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    model, nn = _Exact(X, Y[:, 0], rbf(2)), torch.nn
    model.features = nn.Sequential(nn.Linear(shape.columns, 200), nn.ReLU(), nn.Linear(200, 2))
    return _built(shape, model)


def _tasks(kernel: Callable[[Shape], Any]) -> Callable[..., Built]:
    def build(shape: Shape, X: Tensor, Y: Tensor) -> Built:
        mean = means.MultitaskMean(means.ConstantMean(), shape.outputs)
        return _built(shape, _Exact(X, Y, kernel(shape), likelihoods.MultitaskGaussianLikelihood(shape.outputs), mean))

    return build


def _derivatives(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    kernel = kernels.Matern52KernelGrad() if len(X) % 2 else kernels.RBFKernelGrad()
    likelihood = likelihoods.MultitaskGaussianLikelihood(shape.columns + 1)
    return _built(shape, _Exact(X, torch.cat([Y[:, :1], X.cos()], -1), kernel, likelihood, means.ConstantMeanGrad()))


def _hadamard(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    built = _built(shape, _Hadamard(X, torch.randint(3, (len(X), 1)), Y[:, 0], rbf(shape.columns)))
    return built._replace(points=lambda rows: (shape.inputs(rows), torch.randint(3, (rows, 1))))


def _sgpr(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    likelihood, kernel = likelihoods.GaussianLikelihood(), EVERY["matern 1/2"](shape.columns)
    kernel = kernels.InducingPointKernel(kernel, shape.inputs(shape.inducing), likelihood)
    return _built(shape, _Exact(X, Y[:, 0], kernel, likelihood))


def _kiss(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    kernel = kernels.GridInterpolationKernel(kernels.RBFKernel(), 16, grid_bounds=[(-0.3, 1.3)] * 2, active_dims=[0, 1])
    return _built(shape, _Exact(X, Y[:, 0], kernel))


def _list(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    members = [models.SingleTaskGP(X[index:], y[index:]) for index, y in enumerate(Y.split(1, -1))]
    return _built(shape, models.ModelListGP(*members), mlls.SumMarginalLogLikelihood)


def _pairwise(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    order = Y[:, 0].argsort(descending=True)
    model = models.PairwiseGP(X, torch.stack([order[:-7], order[7:]], -1))
    return _built(shape, model, models.PairwiseLaplaceMarginalLogLikelihood)


def _latent_kronecker(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    return _built(shape, LatentKroneckerGP(X, torch.linspace(0, 1, shape.outputs).unsqueeze(-1).to(X), Y))


def _variational(strategy: Any, q: Any, likelihood: Any = likelihoods.GaussianLikelihood) -> Callable[..., Built]:
    def build(shape: Shape, X: Tensor, Y: Tensor) -> Built:
        points = shape.inputs(shape.inducing)
        model = _Sparse(lambda gp: strategy(gp, points, q(len(points))), EVERY["matern 1/2"](shape.columns))
        y = (Y[:, 0] > 0).to(Y) if likelihood is likelihoods.BernoulliLikelihood else Y[:, 0]
        return _with_elbo(shape, model, likelihood(), X, y)

    return build


def _coregionalised(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    q = variational.CholeskyVariationalDistribution(shape.inducing, batch_shape=torch.Size([3]))

    def strategy(gp: Any) -> Any:
        latents = variational.VariationalStrategy(gp, shape.inputs(shape.inducing), q)
        return variational.LMCVariationalStrategy(latents, shape.outputs, 3)

    model = _Sparse(strategy, kernels.MaternKernel(0.5, batch_shape=torch.Size([3])), (3,))
    return _with_elbo(shape, model, likelihoods.MultitaskGaussianLikelihood(shape.outputs), X, Y)


def _with_elbo(shape: Shape, model: Any, likelihood: Any, X: Tensor, y: Tensor) -> Built:
    mll = mlls.VariationalELBO(likelihood, model, len(X)).double()
    return Built(model, mll, lambda rows: (shape.inputs(rows),), (X, y))


def _botorch_variational(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    kernel = EVERY["matern 1/2"](shape.columns)
    model = models.SingleTaskVariationalGP(X, Y, covar_module=kernel, inducing_points=shape.inputs(shape.inducing))
    return _with_elbo(shape, model.model, model.likelihood, X, Y[:, 0])._replace(model=model)


def _deep(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    built = _with_elbo(shape, model := Deep([shape.columns, 4, 3], shape.inducing), model.likelihood, X, Y[:, 0])
    return built._replace(mll=mlls.DeepApproximateMLL(built.mll))


class Kind(NamedTuple):
    """The largest sizes are those at which upstream takes about a second.

    Attributes:
        size: The most rows, times the outputs if they are `coupled`.
        outputs: The most outputs.
        kernels: Whether it takes any kernel.
    """

    build: Callable[[Shape, Tensor, Tensor], Built]
    size: int = 1800
    columns: int = 1000
    outputs: int = 1
    coupled: bool = False
    kernels: bool = False
    inducing: int = 0


def _botorch(make: Callable[[Tensor, Tensor], Any], labels: bool = False) -> Callable[..., Built]:
    return lambda shape, X, Y: _built(shape, make(_labelled(X) if labels else X, Y), labels=labels)


def _warped(X: Tensor, Y: Tensor) -> Any:
    return models.SingleTaskGP(X, Y, input_transform=transforms.Warp(X.size(-1), [0, 1]))


_CHOLESKY, _WHITENED = variational.CholeskyVariationalDistribution, variational.VariationalStrategy
BOTORCH = {
    "single task": Kind(_botorch(models.SingleTaskGP), 2200, 2000),
    "any kernel": Kind(lambda s, X, Y: _built(s, models.SingleTaskGP(X, Y, covar_module=s.covariance())), kernels=True),
    "fixed noise": Kind(_botorch(lambda X, Y: models.SingleTaskGP(X, Y, torch.full_like(Y, 0.04)))),
    "warped": Kind(_botorch(_warped)),
    "many outputs": Kind(_botorch(models.SingleTaskGP), columns=100, outputs=30),
    "list": Kind(_list, columns=100, outputs=8),
    "multi-task": Kind(_botorch(lambda X, Y: models.MultiTaskGP(X, Y, -1, output_tasks=[0]), True), 1300, 100),
    "kronecker": Kind(_botorch(models.KroneckerMultiTaskGP), 1800, 50, outputs=16, coupled=True),
    "mixed": Kind(_botorch(lambda X, Y: models.MixedSingleTaskGP(X, Y, cat_dims=[-1]), True), 1200, 50),
    "multi-fidelity": Kind(
        _botorch(lambda X, Y: models.SingleTaskMultiFidelityGP(X, Y, data_fidelities=[1], linear_truncated=False)),
        1200,
        50,
    ),
    "additive saas": Kind(_botorch(map_saas.AdditiveMapSaasSingleTaskGP), 1000, 200),
    "ensemble saas": Kind(_botorch(lambda X, Y: map_saas.EnsembleMapSaasSingleTaskGP(X, Y)), 900, 200),
    "higher order": Kind(_botorch(models.HigherOrderGP), 1200, 10, outputs=8, coupled=True),
    "latent kronecker": Kind(_latent_kronecker, 1200, 10, outputs=8, coupled=True),
    "pairwise": Kind(_pairwise, 300, 10),
    "variational": Kind(_botorch_variational, 8000, 100, inducing=1000),
}
PLAIN = {
    "plain": Kind(_plain, kernels=True),
    "leave one out": Kind(
        lambda s, X, Y: _built(s, _Exact(X, Y[:, 0], rbf(s.columns)), mlls.LeaveOneOutPseudoLikelihood), 1000
    ),
    "deep kernel": Kind(_deep_kernel),
    "plain kronecker": Kind(_tasks(lambda s: kernels.MultitaskKernel(rbf(s.columns), s.outputs)), 3000, 50, 24, True),
    "lcm": Kind(
        _tasks(lambda s: kernels.LCMKernel([rbf(s.columns), kernels.RQKernel()], s.outputs)), 1200, 20, 6, True
    ),
    "derivatives": Kind(_derivatives, 300, 4),
    "hadamard": Kind(_hadamard, 1500, 100),
    "sgpr": Kind(_sgpr, 3000, 100, inducing=300),
    "kiss": Kind(_kiss, 1200, 3),
    "whitened": Kind(_variational(_WHITENED, _CHOLESKY), 8000, 200, inducing=1200),
    "unwhitened": Kind(_variational(variational.UnwhitenedVariationalStrategy, _CHOLESKY), 3000, 50, inducing=700),
    "mean field": Kind(_variational(_WHITENED, variational.MeanFieldVariationalDistribution), 8000, inducing=1200),
    "classifier": Kind(_variational(_WHITENED, _CHOLESKY, likelihoods.BernoulliLikelihood), 8000, 50, inducing=800),
    "student t": Kind(_variational(_WHITENED, _CHOLESKY, likelihoods.StudentTLikelihood), 8000, 50, inducing=800),
    "coregionalised": Kind(_coregionalised, 2000, 20, outputs=10, inducing=400),
    "deep": Kind(_deep, 250, 20, inducing=200),
}
KINDS = BOTORCH | PLAIN
