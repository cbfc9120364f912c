"""Kronecker, low-rank and several-input models against dense references, for fitting and predicting."""

import copy

import gpytorch
import pytest
import torch
from botorch.models import KroneckerMultiTaskGP, ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize, Standardize
from gpytorch import kernels, likelihoods, means
from torch import nn

import safefit
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import parse_limit
from safefit._core.run import Run
from safefit._gp.exact import planner
from safefit._gp.exact.loss import noise_and_residual, systems_of
from safefit._gp.kernels.prior import Prior, forward
from safefit._gp.posterior.lending import lent_factors
from safefit._gp.solvers import low_rank
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.upstream.view import ModelView
from tests.support import exact, zoo
from tests.support.versions import has

pytestmark = pytest.mark.usefixtures("small_tiles", "small_chunks")

TWO = torch.Size([2])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(low_rank, "_MOST_ROWS", 19)


def take(monkeypatch, way):
    """Leave the planner only the first solver that is of this way."""
    wanted = {
        "eigen": lambda solver: "eigendecomposition" in solver.details(),
        "kept": lambda solver: "task by task" in solver.details() and solver.keeps,
        "remade": lambda solver: "task by task" in solver.details() and not solver.keeps,
        "iterative": lambda solver: not solver.is_exact,
        "first": lambda solver: True,
    }[way]
    monkeypatch.setattr(planner, "ranked_solvers", lambda *given: [next(filter(wanted, ranked_solvers(*given)))])


def multitask(X, Y, data=None, wrap=lambda kernel: kernel, features=None, likelihood=None, **noise):
    tasks, likelihood = Y.size(-1), likelihood or likelihoods.MultitaskGaussianLikelihood(Y.size(-1), **noise)
    kernel = wrap(kernels.MultitaskKernel(data or kernels.MaternKernel(ard_num_dims=2), tasks, rank=2))
    return zoo.Exact(X, Y, kernel, likelihood, means.MultitaskMean(means.ConstantMean(), tasks), features)


def sgpr(X, Y, likelihood=None, wrap=lambda kernel: kernel, base=None, **parts):
    likelihood = likelihood or likelihoods.GaussianLikelihood()
    base = base or kernels.ScaleKernel(kernels.MaternKernel(1.5))
    kernel = kernels.InducingPointKernel(base, X[..., :7, :] + 0.01, likelihood)
    return zoo.Exact(X, Y[..., 0], wrap(kernel), likelihood, **parts)


def sparse_multitask(X, Y):
    likelihood = likelihoods.MultitaskGaussianLikelihood(Y.size(-1))
    data = kernels.InducingPointKernel(kernels.MaternKernel(1.5), X[:7] + 0.01, likelihood)
    return multitask(X, Y, data, likelihood=likelihood)


def sparse_botorch(X, Y):
    likelihood = likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.MaternKernel(1.5), X[:7] + 0.01, likelihood)
    return SingleTaskGP(X, Y[:, :1], likelihood=likelihood, covar_module=kernel, input_transform=Normalize(2))


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def batched(*tensors):
    return [torch.stack([tensor, tensor.flip(-1)]) for tensor in tensors]


KRONECKER = {
    "plain": multitask,
    "scaled": lambda X, Y: multitask(X, Y, kernels.ScaleKernel(kernels.RBFKernel()), kernels.ScaleKernel),
    "any data kernel": lambda X, Y: multitask(X, Y, kernels.RQKernel() + kernels.LinearKernel()),
    "correlated noise": lambda X, Y: multitask(X, Y, rank=2),
    "one noise": lambda X, Y: multitask(X, Y, has_task_noise=False),
    "deep": lambda X, Y: multitask(X, Y, features=network()),
    "lcm of one": lambda X, Y: multitask(X, Y, wrap=lambda _: kernels.LCMKernel([kernels.RBFKernel()], Y.size(-1))),
    "botorch": lambda X, Y: KroneckerMultiTaskGP(X, Y, input_transform=Normalize(2), outcome_transform=Standardize(3)),
    "batched": lambda X, Y: multitask(*batched(X, Y), rank=1, batch_shape=TWO),
}
LOW_RANK = {
    "sgpr": sgpr,
    "scaled sgpr": lambda X, Y: sgpr(X, Y, wrap=kernels.ScaleKernel),
    "sgpr of a sum": lambda X, Y: sgpr(X, Y, base=kernels.RQKernel() + kernels.MaternKernel(0.5, active_dims=[1])),
    "deep sgpr": lambda X, Y: sgpr(X, Y, features=network(), mean=means.LinearMean(2)),
    "fixed noise": lambda X, Y: sgpr(X, Y, likelihoods.FixedNoiseGaussianLikelihood(0.1 + X[:, 0], True)),
    "batched sgpr": lambda X, Y: sgpr(*batched(X, Y), likelihoods.GaussianLikelihood(batch_shape=TWO)),
    "copied sgpr": lambda X, Y: copy.deepcopy(sgpr(X, Y)),
    "botorch sgpr": sparse_botorch,
    "random features": lambda X, Y: zoo.Exact(X, Y[:, 0], kernels.ScaleKernel(kernels.RFFKernel(6, num_dims=2))),
    "linear": lambda X, Y: zoo.Exact(X, Y[:, 0], kernels.LinearKernel(ard_num_dims=2)),
    "linear outputs": lambda X, Y: SingleTaskGP(X, Y[:, :2], covar_module=kernels.LinearKernel(batch_shape=TWO)),
}
MODELS = KRONECKER | LOW_RANK | {"sparse multi-task": sparse_multitask}
CASES = [(name, "first") for name in MODELS] + [("sparse multi-task", "remade")]
CASES += [(name, way) for name in ("correlated noise", "any data kernel", "batched") for way in ("kept", "remade")]


def build(name, rows=45, device="cpu", dtype=torch.float64):
    """Every parameter is moved off its start, where the tasks' noises are all equal."""
    X, Y = (tensor.to(device) for tensor in zoo.data(rows, outputs=3, dtype=dtype))
    torch.manual_seed(0)
    model = MODELS[name](X, Y).to(X)
    for parameter in model.parameters():
        parameter.data.mul_(1 + 0.2 * torch.rand(parameter.shape).to(X)).add_(0.05 * torch.rand(parameter.shape).to(X))
    return zoo.exact_mll(model)


def dense_posterior(model, *inputs):
    """The textbook's formulas on the model's own prior. Upstream's Kronecker variance is wrong for unequal noises."""
    model.eval()
    batch = torch.broadcast_shapes(model.train_inputs[0].shape[:-2], inputs[0].shape[:-2])
    pairs = zip(model.train_inputs, inputs, strict=True)
    joint = forward(model, [torch.cat([x.expand(*batch, -1, -1) for x in pair], -2) for pair in pairs])
    observed = model.likelihood(forward(model, model.train_inputs), list(model.train_inputs))
    size, whole = observed.loc.size(-1), joint.covariance_matrix
    gain = torch.linalg.solve(observed.covariance_matrix, whole[..., :size, size:]).mT
    residual = (model.train_targets - observed.mean).reshape(*observed.batch_shape, size, 1)
    return joint.loc[..., size:] + (gain @ residual)[..., 0], whole[..., size:, size:] - gain @ whole[..., :size, size:]


@pytest.mark.parametrize(("name", "way"), CASES)
def test_loss_and_gradients_are_upstreams(name, way, monkeypatch):
    take(monkeypatch, way)
    mll = build(name)
    expected = exact.by_upstream(mll)  # This leaves its added loss terms on the model.
    assert safefit.plan(mll).strategy == ("low-rank Woodbury" if name in LOW_RANK else "Kronecker")
    torch.testing.assert_close(exact.by_safefit(mll), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("name", "way"), CASES)
def test_joint_posteriors_and_their_gradients_are_the_textbooks(name, way, monkeypatch):
    take(monkeypatch, way)
    model = build(name).model.eval()
    X = zoo.data(12, seed=1)[0].view(3, 1, 4, 2).requires_grad_()

    def with_gradient(mean, covariance):
        return mean, covariance, torch.autograd.grad(mean.sin().sum() + covariance.sin().sum(), X)[0]

    expected = with_gradient(*dense_posterior(model, X))
    with Run(HOST, parse_limit("1GiB"), is_fit=False) as run, lent_factors(model, run):
        posterior = model(X)
        torch.testing.assert_close(with_gradient(posterior.loc, posterior.covariance_matrix), expected)


@pytest.mark.parametrize(("name", "way"), [case for case in CASES if "botorch" not in case[0]])
def test_marginals_are_the_textbooks(name, way, monkeypatch):
    take(monkeypatch, way)
    model, X = build(name).model, zoo.data(9, seed=1)[0]
    mean, covariance = dense_posterior(model, X)
    result = safefit.predict(model, X)
    if name == "linear outputs":
        mean, covariance = (model.posterior(X).mean, model.posterior(X).variance.flatten().diag())
    torch.testing.assert_close(result.mean.flatten(), mean.flatten())
    torch.testing.assert_close(result.variance.flatten(), covariance.diagonal(dim1=-1, dim2=-2).flatten())


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("name", ["botorch", "list", "sgpr", "botorch sgpr", "random features"])
def test_predictions_are_upstreams_with_its_transforms_and_noise(name, noise):
    if name == "botorch" and not has(botorch="0.18"):
        pytest.skip("BoTorch 0.15 transforms this model's training inputs twice.")
    (X, Y), points = zoo.data(45, outputs=3), zoo.data(9, seed=1)[0]
    model = ModelListGP(KroneckerMultiTaskGP(X, Y)) if name == "list" else MODELS[name](5 * X, 7 * Y + 3).double()
    result = safefit.predict(model.eval(), points, noise)
    safefit.release(model)
    with torch.no_grad():
        expected = model.posterior(points, observation_noise=noise) if hasattr(model, "posterior") else model(points)
        expected = model.likelihood(expected) if noise and not hasattr(model, "posterior") else expected
        torch.testing.assert_close((result.mean, result.variance), (expected.mean, expected.variance))


def test_botorchs_kronecker_variance_is_right_for_unequal_noises():
    model, X = KroneckerMultiTaskGP(*zoo.data(30, outputs=3)), zoo.data(5, seed=1)[0]
    model.likelihood.task_noises = torch.tensor([0.001, 0.1, 3.0], dtype=X.dtype)
    expected = dense_posterior(model, X)[1].diagonal().view(5, 3)
    torch.testing.assert_close(safefit.predict(model, X).variance, expected)


def test_sgpr_without_its_diagonal_correction():
    model, X = build("sgpr").model, zoo.data(9, seed=1)[0]
    with gpytorch.settings.sgpr_diagonal_correction(False):
        torch.testing.assert_close(safefit.predict(model, X).variance, dense_posterior(model, X)[1].diagonal())


@pytest.mark.parametrize(("name", "way"), [("correlated noise", "eigen"), ("plain", "kept"), ("sgpr", "first")])
def test_the_factorisation_solves_the_whole_system(name, way, monkeypatch):
    take(monkeypatch, way)
    mll = build(name).eval()
    model, solver = mll.model, planner.Planner(ModelView(mll), 2**30, predicting=True).solver
    with torch.no_grad(), Run(HOST, parse_limit("1GiB"), is_fit=False) as run:
        dense = mll.likelihood(forward(model, model.train_inputs)).covariance_matrix[None]
        prior = Prior(model, model.train_inputs, solver.model.route, solver.tiling)
        ((_, system),) = systems_of(prior, *noise_and_residual(mll, prior, (), {}))
        factor, rhs, points = solver.factorize(system), torch.randn_like(dense[..., :3]), slice(0, prior.points)
        torch.testing.assert_close(system.tiles.block(points, points) + system.noise.diag_embed(), dense)
        torch.testing.assert_close(solver.matmul(system, rhs), dense @ rhs)
        torch.testing.assert_close(dense @ factor.solve(rhs, run), rhs)
        torch.testing.assert_close(dense[0] @ factor.alpha(system.residual, run)[0], system.residual[0])
        torch.testing.assert_close(factor.inv_quad(rhs, run), (rhs * torch.linalg.solve(dense, rhs)).sum(1))
        torch.testing.assert_close(factor.logdet(run), dense.logdet())


@pytest.mark.parametrize("name", ["correlated noise", "deep sgpr", "sparse multi-task"])
def test_on_a_device_in_float32(name, device):
    mll, X = build(name, device=device, dtype=torch.float32), zoo.data(9, seed=1)[0]
    reference = build(name, dtype=torch.float32).double()
    loss, gradients = exact.by_safefit(mll)
    expected = exact.by_upstream(reference)
    torch.testing.assert_close((loss, gradients), expected, rtol=2e-3, atol=2e-3, check_dtype=False)
    mean = safefit.predict(mll.model, X.float()).mean.flatten()
    torch.testing.assert_close(mean, dense_posterior(reference.model, X)[0].float(), rtol=2e-3, atol=2e-3)


def test_tasks_go_to_conjugate_gradients_one_by_one(monkeypatch):
    take(monkeypatch, "iterative")
    mll, X = build("correlated noise", 120), zoo.data(5, seed=1)[0]
    with pytest.warns(safefit.FallbackWarning, match="120 rows"):
        torch.testing.assert_close(exact.by_safefit(mll), exact.by_upstream(mll), rtol=0.05, atol=0.01)
    with pytest.warns(safefit.FallbackWarning, match="tolerance"):
        result = safefit.predict(mll.model, X)
    mean, covariance = dense_posterior(mll.model, X)
    torch.testing.assert_close((result.mean.flatten(), result.variance.flatten()), (mean, covariance.diagonal()))


def test_several_inputs_predict_through_tiles():
    model, X = exact.build("hadamard", 60).model, zoo.data(40, seed=1)[0]
    inputs, sizes, own = (X, X[:, 1:].round().long()), [], model.forward
    mean, covariance = dense_posterior(model, *inputs)
    model.forward = lambda x, task: sizes.append(len(x)) or own(x, task)
    result = safefit.predict(model, inputs)
    torch.testing.assert_close((result.mean, result.variance), (mean, covariance.diagonal()))
    assert max(sizes) <= 40  # One tile of rows beside one of columns.


def test_features_that_depend_on_the_other_rows_are_made_beside_the_training_rows():
    class ByRange(nn.Module):
        def forward(self, x):
            return x / x.amax(-2, keepdim=True)

    X, Y = zoo.data(45)
    model, points = zoo.Exact(X, Y[:, 0], features=ByRange()).double(), 0.5 * zoo.data(9, seed=1)[0]
    torch.testing.assert_close(safefit.predict(model, points).mean, dense_posterior(model, points)[0])
