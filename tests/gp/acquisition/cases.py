"""Models and acquisition functions to combine, and a way to evaluate one as a search would."""

import contextlib

import torch
from botorch import acquisition, models
from botorch.acquisition.multi_objective import logei as hypervolume
from botorch.acquisition.multi_objective.parego import qLogNParEGO
from botorch.acquisition.risk_measures import Expectation
from botorch.models import transforms
from botorch.models.transforms.input import InputPerturbation
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from gpytorch import kernels, means

from safefit._core.memory.sizes import parse_limit
from safefit._gp.acquisition.search import Search
from safefit._gp.acquisition.session import served

COLUMNS = 3
BOUNDS = torch.tensor([[0.0] * COLUMNS, [1.0] * COLUMNS], dtype=torch.float64)


def data(rows=25, outputs=1):
    X = torch.rand(rows, COLUMNS, dtype=torch.float64, generator=torch.Generator().manual_seed(rows))
    return X, torch.stack([5 + (output + 2) * (4 * X + output).sin().sum(-1) for output in range(outputs)], -1)


def sampler(count=32):
    return SobolQMCNormalSampler(torch.Size([count]))


def _with(**parts):
    return lambda X, Y: models.SingleTaskGP(X, Y, **{name: make() for name, make in parts.items()})


def _scaled(nu, **options):
    return lambda: kernels.ScaleKernel(kernels.MaternKernel(nu, **options))


SINGLE = {
    "default": models.SingleTaskGP,
    "fixed noise": lambda X, Y: models.SingleTaskGP(X, Y, 0.01 + 0.1 * X[:, :1]),
    "normalized": _with(input_transform=lambda: transforms.Normalize(COLUMNS, indices=[0, 2])),
    "warped": _with(input_transform=lambda: transforms.Warp(COLUMNS, [0, 1])),
    "unstandardized": _with(outcome_transform=lambda: None),
    "matern 1/2": _with(covar_module=_scaled(0.5)),
    "matern 3/2": _with(covar_module=_scaled(1.5, active_dims=[2, 0])),
    "matern 5/2": _with(covar_module=_scaled(2.5, ard_num_dims=COLUMNS)),
    "matern 3/2, standardized": _with(
        covar_module=_scaled(1.5), input_transform=lambda: transforms.input.InputStandardize(COLUMNS)
    ),
    "linear mean": _with(mean_module=lambda: means.LinearMean(COLUMNS)),
    "sum of kernels": _with(covar_module=lambda: kernels.RQKernel(active_dims=[0]) + kernels.PeriodicKernel()),
    "mixed": lambda X, Y: models.MixedSingleTaskGP(torch.cat([X[:, :2], X[:, 2:].round()], -1), Y, [2]),
    "multi-fidelity": lambda X, Y: models.SingleTaskMultiFidelityGP(X, Y, data_fidelities=[2]),
    "perturbed": _with(input_transform=lambda: InputPerturbation(0.1 * torch.eye(COLUMNS)[:2])),
    "logarithm": lambda X, Y: models.SingleTaskGP(X, Y.exp(), outcome_transform=transforms.Log()),
}
SEVERAL = {
    "batched": models.SingleTaskGP,
    "batched, summed kernels": _with(
        covar_module=lambda: kernels.MaternKernel(batch_shape=torch.Size([2])) + kernels.RBFKernel()
    ),
    "list": lambda X, Y: models.ModelListGP(SINGLE["normalized"](X, Y[:, :1]), SINGLE["matern 5/2"](X[5:], Y[5:, 1:])),
}


def build(name, rows=25):
    """A model whose parameters differ from each other and from their starting values."""
    torch.manual_seed(0)
    model = SINGLE[name](*data(rows)) if name in SINGLE else SEVERAL[name](*data(rows, 2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.3 * torch.rand_like(parameter)).add_(0.02 * torch.rand_like(parameter))
    return model.eval()


def _first(samples, X=None):
    return samples[..., 0]


def _weights(*values):
    return torch.tensor(values, dtype=torch.float64)


def _noisy(kind=acquisition.qLogNoisyExpectedImprovement, **options):
    return lambda model, X: kind(model, X[:10], **{"sampler": sampler(), "prune_baseline": False} | options)


def _pending():
    return data(2)[0]


OF_ONE = {
    "qLogEI": lambda model, X: acquisition.qLogExpectedImprovement(model, 8.0),
    "qLogEI, pending": lambda model, X: acquisition.qLogExpectedImprovement(
        model, 8.0, sampler(), X_pending=_pending()
    ),
    "qLogEI, warm": lambda model, X: acquisition.qLogExpectedImprovement(model, 8.0, tau_relu=0.05, tau_max=0.5),
    "qLogEI, thin": lambda model, X: acquisition.qLogExpectedImprovement(model, 8.0, sampler(), fat=False),
    "qLogNEI": lambda model, X: acquisition.qLogNoisyExpectedImprovement(model, X),
    "qLogNEI, pending": _noisy(X_pending=_pending()),
    "qLogNEI, appended": _noisy(X_pending=_pending(), incremental=False),
    "qLogNEI, uncached": _noisy(cache_root=False),
    "qLogNEI, minimised": _noisy(posterior_transform=acquisition.ScalarizedPosteriorTransform(_weights(-2.0), 1.0)),
    "qNEI": lambda model, X: _noisy(acquisition.qNoisyExpectedImprovement, sampler=IIDNormalSampler(torch.Size([32])))(
        model, X
    ),
    "qLogNEI, expected": _noisy(objective=Expectation(n_w=2)),
    "qUCB": lambda model, X: acquisition.qUpperConfidenceBound(model, 2.0, sampler()),
    "qNIPV": lambda model, X: acquisition.qNegIntegratedPosteriorVariance(model, X[:5] / 2),
    "fixed feature": lambda model, X: _Padded(
        acquisition.FixedFeatureAcquisitionFunction(_noisy()(model, X), 3, [1], [0.5])
    ),
}
OF_TWO = {
    "qLogNEHVI": lambda model, X: hypervolume.qLogNoisyExpectedHypervolumeImprovement(model, [0, 0], X[:6], sampler(8)),
    "qLogNEHVI, pending": lambda model, X: hypervolume.qLogNoisyExpectedHypervolumeImprovement(
        model, [0, 0], X[:6], sampler(8), X_pending=_pending(), max_iep=2
    ),
    "qLogNParEGO": lambda model, X: qLogNParEGO(model, X, sampler=sampler()),
    "qLogNEI, constrained": _noisy(
        objective=acquisition.GenericMCObjective(_first), constraints=[lambda Y: Y[..., 1] - 6]
    ),
    "qLogNEI, scalarized": _noisy(posterior_transform=acquisition.ScalarizedPosteriorTransform(_weights(1.0, -0.5))),
    "qLogEI, linear": lambda model, X: acquisition.qLogExpectedImprovement(
        model, 9.0, sampler(), acquisition.LinearMCObjective(_weights(1.0, 0.5))
    ),
    "qLogEI, scalarized": lambda model, X: acquisition.qLogExpectedImprovement(
        model, 9.0, sampler(), posterior_transform=acquisition.ScalarizedPosteriorTransform(_weights(1.0, 0.5))
    ),
}


class _Padded(acquisition.AcquisitionFunction):
    """Gives a function of two columns the three that the others take."""

    def __init__(self, inner):
        super().__init__(None)
        self.inner = inner

    def forward(self, X):
        return self.inner(X[..., :2])


def function_of(name, model):
    torch.manual_seed(1)
    return (OF_ONE | OF_TWO)[name](model, data()[0])


def value_and_gradient(function, X):
    values = function(X := X.detach().requires_grad_())
    return values.detach(), torch.autograd.grad(values @ torch.linspace(1, 2, len(X)).to(values), X)[0]


@contextlib.contextmanager
def in_a_search(function, limit=None, device="cpu"):
    with served([function], torch.device(device), parse_limit(limit), Search(differentiates=True)):
        yield
