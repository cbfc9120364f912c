"""Exact GPs that reach the engines by every route, and a comparison with upstream's Cholesky."""

import gpytorch
import torch
from botorch import models
from botorch.models import transforms
from botorch.optim.closures import get_loss_closure
from gpytorch import kernels, likelihoods, means
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal

import safefit
from tests.support import zoo


class Cauchy(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + ((x1[..., :, None, :] - x2[..., None, :, :]) / self.lengthscale).square().sum(-1))


class StretchedRBF(kernels.RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(3 * x1, 3 * x2, **params)


class MedianRBF(kernels.RBFKernel):
    """Each entry depends on all the rows, so tiles of it would be wrong."""

    def forward(self, x1, x2, **params):
        return super().forward(x1 / x1.std(), x2 / x1.std(), **params)


class Hadamard(gpytorch.models.ExactGP):
    def __init__(self, X, y):
        super().__init__((X, (X[:, :1] > 0.5).long()), y, likelihoods.GaussianLikelihood())
        self.mean_module = means.ConstantMean()
        self.data_kernel, self.task_kernel = kernels.RBFKernel(), kernels.IndexKernel(2)

    def forward(self, x, task):
        return MultivariateNormal(self.mean_module(x), self.data_kernel(x).mul(self.task_kernel(task)))


class IndependentTasks(zoo.Exact):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class Penalty(gpytorch.mlls.AddedLossTerm):
    def __init__(self, value):
        self.value = value

    def loss(self, *params):
        return self.value


class Penalised(zoo.Exact):
    def __init__(self, X, y):
        super().__init__(X, y)
        self.register_added_loss_term("penalty")

    def forward(self, x):
        self.update_added_loss_term("penalty", Penalty(-self.covar_module.outputscale.square()))
        return super().forward(x)


def _of(build):
    return lambda X, Y: (model := build(X, Y).to(X), zoo.exact_mll(model))


def _with(kernel):
    return lambda X, Y: zoo.plain(X, Y, kernel=kernel())


def _independent_tasks(X, Y):
    two = torch.Size([2])
    parts = kernels.MaternKernel(batch_shape=two), likelihoods.MultitaskGaussianLikelihood(2)
    return IndependentTasks(X, torch.cat([Y, Y.square()], -1), *parts, means.ConstantMean(batch_shape=two))


def _coregionalised(X, Y):
    parts = kernels.LCMKernel([kernels.RBFKernel(), kernels.RQKernel()], 2), likelihoods.MultitaskGaussianLikelihood(2)
    return zoo.Exact(X, torch.cat([Y, Y.square()], -1), *parts, means.MultitaskMean(means.ConstantMean(), 2))


def _learned_extra_noise(X, Y):
    noise = 0.01 + 0.1 * X[:, 0]
    return zoo.plain(X, Y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise=True))


_FROM_THE_ZOO = (
    "single task", "fixed noise", "normalized", "warped", "two outputs", "batched", "multi-task", "mixed",
    "multi-fidelity", "additive saas", "ensemble saas", "list", "priors", "deep kernel", "plain multi-task",
)  # fmt: skip
TILED = {name: zoo.EVERY[name] for name in _FROM_THE_ZOO if name in zoo.EVERY} | {
    "sum": _with(lambda: kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1])) + kernels.LinearKernel()),
    "product": _with(lambda: kernels.PeriodicKernel(active_dims=[0]) * kernels.MaternKernel(1.5, active_dims=[1])),
    "active dims": _with(lambda: kernels.ScaleKernel(kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1])))),
    "spectral": _with(lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2)),
    "user's kernel": _with(lambda: Cauchy(ard_num_dims=2)),
    "subclass": _with(StretchedRBF),
    "keops sum": _with(lambda: kernels.keops.RBFKernel() + kernels.keops.MaternKernel()),
    "linear mean": lambda X, Y: zoo.plain(X, Y, mean=means.LinearMean(2)),
    "learned extra noise": _learned_extra_noise,
    "added loss": _of(lambda X, Y: Penalised(X, Y[:, 0])),
    "coregionalised": _of(_coregionalised),
    "hadamard": _of(lambda X, Y: Hadamard(X, Y[:, 0])),
    "independent tasks": _of(_independent_tasks),
    "appended": _of(lambda X, Y: models.SingleTaskGP(X, Y, input_transform=transforms.input.InputStandardize(2))),
}


def build(name, n, device="cpu", dtype=torch.float64):
    X, Y = zoo.data(n, dtype=dtype)
    torch.manual_seed(0)
    return TILED[name](X.to(device), Y.to(device))[1]


def _gradients(mll):
    return {name: p.grad.cpu().clone() for name, p in mll.named_parameters() if p.grad is not None}


def by_upstream(mll):
    mll.train().zero_grad()
    model = mll.model
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.use_keops(False):
        if hasattr(model, "transform_inputs"):
            loss = get_loss_closure(mll)().sum()
        else:
            loss = -mll(model(*model.train_inputs), model.train_targets).sum()
        loss.backward()
    return loss.item(), _gradients(mll)


def by_safefit(mll, memory_limit=None):
    for step in safefit.train_steps(mll, torch.optim.SGD(mll.parameters(), lr=0), 1, memory_limit=memory_limit):
        result = step.loss, _gradients(mll)
    return result
