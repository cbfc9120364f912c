import contextlib

import botorch
import gpytorch
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import safefit
from safefit._torch import solves
from tests.support import zoo
from tests.support.tools import python
from tests.support.versions import needs

TRUE_LIMIT = 524_280


class Cublas(TorchDispatchMode):
    """Refuses wide solves on a device, as cuBLAS does. Entered first, it sees what safefit passes on."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in ("linalg_solve_triangular", "triangular_solve", "cholesky_solve"):
            rhs = args[1 if name == "linalg_solve_triangular" else 0]
            if rhs.device.type != "cpu" and rhs.size(-1 if kwargs.get("left", True) else -2) > self.limit:
                raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasStrsmBatched`")
        return func(*args, **kwargs)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(solves, "MAX_RIGHT_HAND_SIDES", 50)
    with Cublas(50):
        yield


def value_and_gradients(function, tensors, device):
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    value = function(*leaves)
    return [tensor.cpu() for tensor in (value, *torch.autograd.grad(value.sin().sum(), leaves))]


def triangle(*batch):
    return torch.rand(*batch, 3, 3, dtype=torch.float64).tril() + 2 * torch.eye(3)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("left", [True, False])
def test_one_past_the_true_limit(left, batch, device):
    rhs = torch.rand(*batch, 3, TRUE_LIMIT + 1, dtype=torch.float64)
    tensors = [triangle(*batch), rhs if left else rhs.mT]

    def solve(A, B):
        return torch.linalg.solve_triangular(A, B, upper=False, left=left)

    with Cublas(TRUE_LIMIT):
        with pytest.raises(RuntimeError, match="CUBLAS"):
            value_and_gradients(solve, tensors, device)
        with safefit.scope():
            actual = value_and_gradients(solve, tensors, device)
    torch.testing.assert_close(actual, value_and_gradients(solve, tensors, "cpu"))


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(
    "function",
    [
        lambda A, B: torch.cholesky_solve(B, A),
        lambda A, B: torch.triangular_solve(B, A, upper=False, transpose=True).solution,
        lambda A, B: torch.linalg.solve_triangular(A.expand(2, 3, 3), B, upper=False, unitriangular=True),
        lambda A, B: torch.linalg.qr((A @ B).mT).Q,
    ],
    ids=["cholesky_solve", "triangular_solve", "broadcast", "built-in QR backward"],
)
def test_other_solves(function, device, low_limit):
    tensors = [triangle(), torch.rand(3, 123, dtype=torch.float64)]
    with pytest.raises(RuntimeError, match="CUBLAS"):
        value_and_gradients(function, tensors, device)
    with safefit.scope():
        actual = value_and_gradients(function, tensors, device)
    torch.testing.assert_close(actual, value_and_gradients(function, tensors, "cpu"))


def test_out_argument(device, low_limit):
    A, B = triangle().to(device), torch.rand(3, 123, dtype=torch.float64).to(device)
    out = torch.empty_like(B)
    with safefit.scope():
        torch.linalg.solve_triangular(A, B, upper=False, out=out)
    torch.testing.assert_close((A @ out).cpu(), B.cpu())


@contextlib.contextmanager
def preconditioned():
    settings = gpytorch.settings
    with settings.fast_computations(True, True, True), settings.max_cholesky_size(0):  # noqa: SIM117
        with settings.min_preconditioning_size(10):
            yield


def gradients_of_a_step(device):
    model, mll = zoo.plain(*(tensor.to(device) for tensor in zoo.data(120)))
    torch.manual_seed(0)
    mll(model(*model.train_inputs), model.train_targets).backward()
    return [parameter.grad.cpu() for parameter in mll.parameters()]


def test_a_preconditioned_gp_step_has_the_same_gradients(device, monkeypatch):
    with preconditioned():
        expected = gradients_of_a_step(device)
        monkeypatch.setattr(solves, "MAX_RIGHT_HAND_SIDES", 50)
        with Cublas(50):
            with pytest.raises(RuntimeError, match="CUBLAS"):
                gradients_of_a_step(device)
            with safefit.scope():
                torch.testing.assert_close(gradients_of_a_step(device), expected)


def by_fit(mll, X, y):
    safefit.fit_gpytorch_mll(mll, data_loader=[(X, y)], optimizer_kwargs={"step_limit": 1}, to_cpu=False)


def by_steps(mll, X, y):
    list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, [(X, y)]))


def by_minimize(mll, X, y):
    def closure():
        (loss := -mll(mll.model(X), y)).backward()
        return loss, [parameter.grad for parameter in mll.parameters()]

    safefit.torch_minimize(closure, dict(mll.named_parameters()), step_limit=1)


@pytest.mark.parametrize("entry_point", [by_fit, by_steps, by_minimize])
def test_every_entry_point_is_guarded(entry_point, device, low_limit):
    X, Y = (tensor.to(device) for tensor in zoo.data(120))
    model, mll = zoo.plain_variational(X, Y)
    with pytest.raises(RuntimeError, match="CUBLAS"):
        model(X)
    entry_point(mll, X, Y[:, 0])
    assert mll.likelihood.raw_noise.item() != 0


def test_with_no_accelerator_nothing_is_intercepted():
    code = """
        import torch, safefit
        from torch.utils._python_dispatch import _get_current_dispatch_mode
        with safefit.scope():
            print(_get_current_dispatch_mode(), torch.cuda.is_initialized())
    """
    assert python(code, CUDA_VISIBLE_DEVICES="") == "None False"


def modes_during(model):
    """Record, at each evaluation of the model's mean, whether a mode of safefit's is on."""
    seen = []

    def note(mean):
        stack = _get_current_dispatch_mode_stack()
        seen.append(any(type(mode).__module__.startswith("safefit") for mode in stack))
        return mean

    zoo.sabotage(model, 0, note)
    return seen


@pytest.mark.parametrize("name", ["single task", "plain variational"])
@pytest.mark.parametrize("by_loop", [False, True])
def test_the_steady_steps_of_a_small_fit_run_without_the_mode(name, by_loop, device):
    model, mll = zoo.build(name, device)
    seen, loader = modes_during(model), zoo.loader_for(name).get("data_loader")
    if by_loop:
        list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 6, loader))
    else:
        settings = {"step_limit": 5} if loader else {"options": {"maxiter": 5}}
        safefit.fit_gpytorch_mll(mll, data_loader=loader, optimizer_kwargs=settings, to_cpu=False)
    assert any(seen)
    assert seen[-5:] == [False] * 5
    with safefit.scope():
        list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 3, loader))
    assert seen[-3:] == [True] * 3


def test_a_wide_batch_after_narrow_ones_is_chunked(device, low_limit):
    X, Y = zoo.data(120)
    batches = [(X[:3], Y[:3]), (X[3:6], Y[3:6]), (X, Y), (X[:3], Y[:3]), (X, Y)]
    losses = []
    for where in (device, "cpu"):
        model, mll = zoo.plain_variational(X.to(where), Y.to(where), inducing=2)
        model.variational_strategy.variational_params_initialized.fill_(1)
        losses.append([step.loss for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 5, batches)])
    assert losses[0] == pytest.approx(losses[1])


def test_wide_predictions_and_acquisitions_are_chunked(device, low_limit):
    X, bounds = zoo.data(300, seed=1)[0], torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    model, on_host = zoo.build("single task", device)[0], zoo.build("single task")[0]
    torch.testing.assert_close(safefit.predict(model, X).variance, safefit.predict(on_host, X).variance)
    function = botorch.acquisition.qUpperConfidenceBound(model, 1.0)
    assert safefit.optimize_acqf(function, bounds.to(device), 60, 1, 2, {"maxiter": 1})[1].isfinite()


@needs(torch="2.10")
def test_a_function_first_called_inside_is_compiled(device):
    def backend(graph, inputs):
        return lambda *args: compiled_calls.append(1) or graph(*args)

    compiled_calls, function = [], torch.compile(lambda x: x.sin() + 1, backend=backend)
    with safefit.scope():
        torch.testing.assert_close(function(torch.zeros(3)), torch.ones(3))
    function(torch.zeros(3))
    assert compiled_calls == [1, 1]


def test_the_mode_does_not_import_the_compiler_and_lets_others_do_so():
    code = """
        import sys, torch
        from safefit._torch.solves import chunked_solves
        graphs = []
        with chunked_solves(True):
            torch.ones(2).sum()
            print("torch._dynamo" in sys.modules)
            if torch.__version__ >= "2.10":
                torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(1) or graph)(torch.ones(2))
        print(len(graphs) == (torch.__version__ >= "2.10"))
    """
    assert python(code).split() == ["False", "True"]
