"""The exact GPs that GPyTorch and BoTorch ship or document, each built from a Shape."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from botorch import models
from botorch.models import map_saas, transforms
from botorch.models.contextual_multioutput import LCEMGP
from botorch.models.latent_kronecker_gp import LatentKroneckerGP
from gpytorch import kernels, likelihoods, means, mlls
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from benchmarks.budgets.kernels import EVERY, rbf
from benchmarks.budgets.shapes import Built, Kind, Shape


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


def _built(shape: Shape, model: Any, mll: Any = mlls.ExactMarginalLogLikelihood, labels: bool = False) -> Built:
    model = model.to(shape.dtype)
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


def _dirichlet(shape: Shape, X: Tensor, Y: Tensor) -> Built:
    likelihood = likelihoods.DirichletClassificationLikelihood(Y.argmax(-1), dtype=X.dtype)
    batch = torch.Size([likelihood.num_classes])
    kernel, mean = kernels.RBFKernel(batch_shape=batch), means.ConstantMean(batch_shape=batch)
    return _built(shape, _Exact(X, likelihood.transformed_targets, kernel, likelihood, mean))


def _botorch(make: Callable[[Tensor, Tensor], Any], labels: bool = False) -> Callable[..., Built]:
    return lambda shape, X, Y: _built(shape, make(_labelled(X) if labels else X, Y), labels=labels)


def _warped(X: Tensor, Y: Tensor) -> Any:
    return models.SingleTaskGP(X, Y, input_transform=transforms.Warp(X.size(-1), [0, 1]))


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
    "contextual tasks": Kind(_botorch(lambda X, Y: LCEMGP(X, Y, -1, output_tasks=[0]), True), 1000, 20),
    "higher order": Kind(_botorch(models.HigherOrderGP), 1200, 10, outputs=8, coupled=True),
    "latent kronecker": Kind(_latent_kronecker, 1200, 10, outputs=8, coupled=True),
    "pairwise": Kind(_pairwise, 300, 10),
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
    "dirichlet": Kind(_dirichlet, columns=50, outputs=6),
    "hadamard": Kind(_hadamard, 1500, 100),
    "sgpr": Kind(_sgpr, 3000, 100, inducing=300),
    "kiss": Kind(_kiss, 1200, 3),
}
