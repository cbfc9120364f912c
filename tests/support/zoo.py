"""Small GPs of every kind. Each builder takes (X, Y) and returns the model that predicts, and its MLL."""

import itertools

import gpytorch
import torch
from botorch import models
from botorch.models import map_saas, transforms
from botorch.models.robust_relevance_pursuit_model import RobustRelevancePursuitSingleTaskGP
from gpytorch import kernels, likelihoods, means, mlls, variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal


def data(n=20, d=2, outputs=1, dtype=torch.float64, seed=0, noise=0.05):
    generator = torch.Generator().manual_seed(seed)
    X = torch.rand(n, d, generator=generator, dtype=dtype)
    Y = torch.stack([torch.sin((4 + i) * X[:, 0]) + X[:, -1] for i in range(outputs)], -1)
    return X, Y + noise * torch.randn(Y.shape, generator=generator, dtype=dtype)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, X, y, kernel=None, likelihood=None, mean=None, features=None):
        super().__init__(X, y, likelihood or likelihoods.GaussianLikelihood())
        self.mean_module = mean or means.ConstantMean()
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel()) if kernel is None else kernel
        self.features = features or torch.nn.Identity()

    def forward(self, x):
        x = self.features(x)
        kind = MultitaskMultivariateNormal if isinstance(self.mean_module, means.MultitaskMean) else MultivariateNormal
        return kind(self.mean_module(x), self.covar_module(x))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(
        self,
        inducing,
        distribution=variational.CholeskyVariationalDistribution,
        strategy=variational.VariationalStrategy,
        tasks=None,
    ):
        batch = torch.Size([tasks] if tasks else [])
        made = strategy(self, inducing, distribution(inducing.size(-2), batch_shape=batch))
        super().__init__(variational.IndependentMultitaskVariationalStrategy(made, tasks) if tasks else made)
        self.mean_module = means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def exact_mll(model):
    return mlls.ExactMarginalLogLikelihood(model.likelihood, model)


def plain(X, Y, **parts):
    model = Exact(X, Y.squeeze(-1), **parts).to(X)
    return model, exact_mll(model)


def plain_variational(X, Y, inducing=8, likelihood=None, **options):
    model = Variational(X[:inducing].clone(), **options).to(X)
    return model, mlls.VariationalELBO((likelihood or likelihoods.GaussianLikelihood()).to(X), model, len(X))


def botorch_variational(X, Y, inducing=8, **options):
    model = models.SingleTaskVariationalGP(X, Y, inducing_points=X[:inducing].clone(), **options)
    return model, mlls.VariationalELBO(model.likelihood, model.model, len(X))


def _exact(build):
    return lambda X, Y: (model := build(X, Y), exact_mll(model))


def _two(Y):
    return torch.cat([Y, Y.square()], -1)


def _last_column_as_labels(X):
    return torch.cat([X[:, :-1], X[:, -1:].round()], -1)


def _model_list(X, Y):
    model = models.ModelListGP(models.SingleTaskGP(X, Y), models.SingleTaskGP(X[:12], -Y[:12]))
    return model, mlls.SumMarginalLogLikelihood(model.likelihood, model)


def _pairwise(X, Y):
    order = Y.cpu().squeeze(-1).argsort(descending=True)
    model = models.PairwiseGP(X, torch.stack([order[:-3], order[3:]], -1).to(X.device))
    return model, models.PairwiseLaplaceMarginalLogLikelihood(model.likelihood, model)


def _sgpr(X, Y):
    likelihood = likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.ScaleKernel(kernels.RBFKernel()), X[:6].clone(), likelihood)
    return plain(X, Y, kernel=kernel, likelihood=likelihood)


def _plain_multitask(X, Y):
    return plain(
        X,
        _two(Y),
        kernel=kernels.MultitaskKernel(kernels.RBFKernel(), num_tasks=2),
        mean=means.MultitaskMean(means.ConstantMean(), num_tasks=2),
        likelihood=likelihoods.MultitaskGaussianLikelihood(num_tasks=2),
    )


def _with_priors(X, Y):
    kernel = kernels.MaternKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0.0, 1.0))
    kernel.register_prior("squared", gpytorch.priors.GammaPrior(2.0, 1.0), lambda module: module.lengthscale**2)
    constraint = gpytorch.constraints.Interval(1e-3, 1.0, initial_value=0.1)
    return plain(X, Y, kernel=kernel, likelihood=likelihoods.GaussianLikelihood(noise_constraint=constraint))


BOTORCH = {
    "single task": _exact(models.SingleTaskGP),
    "fixed noise": _exact(lambda X, Y: models.SingleTaskGP(X, Y, torch.full_like(Y, 0.01))),
    "normalized": _exact(lambda X, Y: models.SingleTaskGP(X, Y, input_transform=transforms.Normalize(2))),
    "warped": _exact(lambda X, Y: models.SingleTaskGP(X, Y, input_transform=transforms.Warp(2, [0, 1]))),
    "two outputs": _exact(lambda X, Y: models.SingleTaskGP(X, _two(Y))),
    "batched": _exact(lambda X, Y: models.SingleTaskGP(torch.stack([X, X.flip(-1)]), torch.stack([Y, -Y]))),
    "multi-task": _exact(lambda X, Y: models.MultiTaskGP(_last_column_as_labels(X), Y, task_feature=-1)),
    "kronecker": _exact(lambda X, Y: models.KroneckerMultiTaskGP(X, _two(Y))),
    "mixed": _exact(lambda X, Y: models.MixedSingleTaskGP(_last_column_as_labels(X), Y, cat_dims=[1])),
    "multi-fidelity": _exact(lambda X, Y: models.SingleTaskMultiFidelityGP(X, Y, data_fidelities=[1])),
    "additive saas": _exact(lambda X, Y: map_saas.AdditiveMapSaasSingleTaskGP(X, Y, num_taus=2)),
    "ensemble saas": _exact(lambda X, Y: map_saas.EnsembleMapSaasSingleTaskGP(X, Y, num_taus=2)),
    "custom fit": _exact(RobustRelevancePursuitSingleTaskGP),
    "list": _model_list,
    "pairwise": _pairwise,
    "variational": botorch_variational,
}
if not hasattr(map_saas, "EnsembleMapSaasSingleTaskGP"):
    del BOTORCH["ensemble saas"]
PLAIN = {
    "plain": plain,
    "priors": _with_priors,
    "sgpr": _sgpr,
    "kiss": lambda X, Y: plain(
        X, Y, kernel=kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, grid_bounds=[(-0.5, 1.5)] * 2)
    ),
    "deep kernel": lambda X, Y: plain(X, Y, features=torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())),
    "plain multi-task": _plain_multitask,
    "plain variational": plain_variational,
}
EVERY = BOTORCH | PLAIN


def build(name, device="cpu"):
    X, Y = data()
    torch.manual_seed(0)
    return EVERY[name](X.to(device), Y.to(device))


def loader_for(name):
    X, Y = data()
    return {"data_loader": [(X, Y)]} if name == "plain variational" else {}


def sabotage(model, call, effect):
    """From its `call`-th evaluation on, pass the model's mean through `effect`."""
    calls, forward = itertools.count(), model.mean_module.forward
    model.mean_module.forward = lambda x: effect(forward(x)) if next(calls) >= call else forward(x)


def predict(model, device="cpu"):
    """The mean and the variance at fixed points, with gradients on, as an acquisition function would ask."""
    points = _last_column_as_labels(data(5, seed=1)[0]).to(device)
    output = model.posterior(points) if hasattr(model, "posterior") else model.eval()(points)
    return torch.stack([output.mean, output.variance]).detach().cpu()


class DeepKernel(torch.nn.Module):
    """A network before a GP layer. The MLL is built on `gp_layer` alone."""

    def __init__(self, features, width=2, **options):
        super().__init__()
        self.features, self.gp_layer = features, Variational(torch.rand(8, width) * 2 - 1, **options)

    def forward(self, x):
        return self.gp_layer(self.features(x))


def deep_kernel(X, Y, features=None):
    model = DeepKernel(features or torch.nn.Sequential(torch.nn.Linear(X.size(-1), 2), torch.nn.Tanh())).to(X)
    return model, mlls.VariationalELBO(likelihoods.GaussianLikelihood().to(X), model.gp_layer, len(X))


def variational_list(*members):
    """The MLL of a plain list, from pairs of a model and its MLL."""
    for _, mll in members:
        mll.model.likelihood = mll.likelihood
    model = gpytorch.models.IndependentModelList(*(mll.model for _, mll in members))
    parts = iter([mll for _, mll in members])
    return mlls.SumMarginalLogLikelihood(model.likelihood, model, mll_cls=lambda *_: next(parts))
