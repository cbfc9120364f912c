"""Small models with every kind of part that has a closed form."""

import torch
from botorch import models
from botorch.models import transforms
from botorch.models.kernels import CategoricalKernel
from gpytorch import constraints, kernels, likelihoods, means, priors

from tests.support import zoo


def data(n=12, seed=0, outputs=1):
    """Two continuous columns, and two of labels. The last two rows are equal."""
    X, Y = zoo.data(n, 4, outputs, seed=seed)
    X[:, 2], X[:, 3] = torch.arange(n) % 2, torch.arange(n) // 2 % 2
    X[-1] = X[-2]
    return X, Y


def loss_of(mll):
    model = mll.train().model
    arguments = [model.transform_inputs(x) for x in model.train_inputs] if hasattr(model, "transform_inputs") else []
    return -mll(model(*model.train_inputs), model.train_targets, *arguments)


def with_kernel(build):
    return lambda X, Y: zoo.plain(X, Y, kernel=build())[1]


def botorch(kind, outputs=1, **options):
    def build(X, Y):
        made = {name: value() if callable(value) else value for name, value in options.items()}
        return zoo.exact_mll(kind(X, torch.cat([Y, Y.square()][:outputs], -1), **made))

    return build


def _with_priors():
    base = kernels.MaternKernel(ard_num_dims=4, lengthscale_prior=priors.GammaPrior(3.0, torch.arange(1.0, 5.0)))
    base.register_prior("normal", priors.NormalPrior(1.0, 2.0), "lengthscale")
    base.register_prior("uniform", priors.UniformPrior(0.01, 30.0), "lengthscale")
    return kernels.ScaleKernel(base, outputscale_prior=priors.HalfNormalPrior(2.0))


def _with_other_priors():
    base = kernels.RBFKernel(ard_num_dims=4, lengthscale_prior=priors.HalfCauchyPrior(1.0))
    base.register_prior("squared", priors.GammaPrior(2.0, 1.0), lambda module: module.lengthscale**2)
    base.register_prior("of the logarithm", priors.NormalPrior(0.0, 1.0, transform=torch.log), "lengthscale")
    return kernels.ScaleKernel(base, outputscale_prior=priors.SmoothedBoxPrior(0.8, 2.0, 0.3))


def _partly_frozen():
    base = kernels.RBFKernel(ard_num_dims=4, lengthscale_prior=priors.GammaPrior(2.0, 1.0))
    return kernels.ScaleKernel(base.requires_grad_(False))


def _shared():
    base = kernels.RBFKernel(active_dims=[0, 1])
    return base + kernels.ScaleKernel(base) * kernels.LinearKernel()


def _noise(X, Y):
    fixed = torch.linspace(0.01, 0.1, len(X))
    return zoo.plain(X, Y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(fixed, learn_additional_noise=True))[1]


def _bounded(X, Y):
    kernel = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.05, 4.0))
    mean = means.ConstantMean(priors.NormalPrior(0.0, 1.0), constraints.Interval(-2.0, 3.0))
    return zoo.plain(X, Y, kernel=kernel, mean=mean)[1]


def _warp():
    bounds = torch.tensor([[0.0] * 4, [1.0] * 4])
    warp = transforms.Warp(4, [1, 0], concentration0_prior=priors.LogNormalPrior(0.0, 1.0), bounds=bounds)
    return transforms.ChainedInputTransform(normalize=transforms.Normalize(4, bounds=bounds), warp=warp)


CLOSED = {
    "default": botorch(models.SingleTaskGP),
    "one lengthscale": with_kernel(lambda: kernels.ScaleKernel(kernels.RBFKernel())),
    **{f"Matérn {nu}": with_kernel(lambda nu=nu: kernels.MaternKernel(nu, ard_num_dims=4)) for nu in (0.5, 1.5, 2.5)},
    "RQ": with_kernel(lambda: kernels.RQKernel(ard_num_dims=2, active_dims=[1, 0])),
    "periodic": with_kernel(lambda: kernels.PeriodicKernel(ard_num_dims=4) * kernels.PeriodicKernel(active_dims=[0])),
    "polynomials": with_kernel(
        lambda: kernels.LinearKernel(ard_num_dims=4) + kernels.PolynomialKernel(3) + kernels.ConstantKernel()
    ),
    "shared": with_kernel(_shared),
    "categorical": with_kernel(lambda: CategoricalKernel(active_dims=[2, 3])),
    "index": with_kernel(lambda: kernels.RBFKernel() + kernels.IndexKernel(3, rank=2, active_dims=[2])),
    "priors": with_kernel(_with_priors),
    "other priors": with_kernel(_with_other_priors),
    "partly frozen": with_kernel(_partly_frozen),
    "bounded": _bounded,
    "fixed and learned noise": _noise,
    "linear mean": lambda X, Y: zoo.plain(X, Y, mean=means.LinearMean(4))[1],
    "zero mean": lambda X, Y: zoo.plain(X, Y, mean=means.ZeroMean())[1],
    "two outputs": botorch(models.SingleTaskGP, 2, input_transform=lambda: transforms.Normalize(4)),
    "mixed": botorch(models.MixedSingleTaskGP, 2, cat_dims=[2, 3]),
    "multi-task": botorch(models.MultiTaskGP, task_feature=2),
    "Kronecker": botorch(models.KroneckerMultiTaskGP, 2),
    "fidelities": botorch(models.SingleTaskMultiFidelityGP, iteration_fidelity=0, data_fidelities=[1]),
    "decays": botorch(
        models.SingleTaskMultiFidelityGP, iteration_fidelity=0, data_fidelities=[1, 2], linear_truncated=False
    ),
    "warped": botorch(models.SingleTaskGP, input_transform=_warp),
}
