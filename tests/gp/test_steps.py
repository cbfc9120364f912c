import functools

import pytest
import torch
from gpytorch.optim import NGD
from gpytorch.variational import NaturalVariationalDistribution

import safefit
from tests.support import zoo
from tests.support.tools import allocated, assert_same_parameters

OPTIMIZERS = [
    functools.partial(torch.optim.Adam, lr=0.1),
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=3),
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["plain", "deep kernel", "plain variational"])
def test_it_is_the_hand_written_loop(name, make_optimizer):
    X, Y = zoo.data()
    minibatch = name == "plain variational"
    batches = list(zip(X.split(8), Y[:, 0].split(8), strict=True)) if minibatch else [(X, Y[:, 0])]
    model, by_hand = zoo.build(name)
    optimizer, expected = make_optimizer(by_hand.parameters()), []

    def closure(x, y):
        optimizer.zero_grad()
        (loss := -by_hand(model(x), y)).backward()
        return loss

    for index in range(5):
        expected.append(optimizer.step(functools.partial(closure, *batches[index % len(batches)])).item())

    _, mll = zoo.build(name)
    steps = list(safefit.train_steps(mll, make_optimizer(mll.parameters()), 5, batches if minibatch else None))

    assert [step.index for step in steps] == [0, 1, 2, 3, 4]
    assert [step.loss for step in steps] == pytest.approx(expected)
    assert {type(step.loss) for step in steps} == {float}
    assert_same_parameters(mll, by_hand)


@pytest.mark.parametrize("ending", ["end", "break", "raise"])
def test_it_releases_however_it_ends(ending, device):
    _, mll = zoo.build("plain", device)
    before = allocated(device, collect=True)

    def loop():
        for step in safefit.train_steps(mll, torch.optim.SGD(mll.parameters(), lr=0.1), 3):
            assert allocated(device) > before
            if step.index == 1 and ending == "break":
                break
            if step.index == 1 and ending == "raise":
                raise KeyError

    if ending == "raise":
        with pytest.raises(KeyError):
            loop()
    else:
        loop()
    assert allocated(device) == before
    assert safefit.report(mll).steps == (3 if ending == "end" else 2)


def test_constraints_without_a_transform_are_enforced():
    model, mll = zoo.build("single task")
    list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.3), 10))
    assert model.likelihood.noise.item() >= 0.99e-4
    assert model.covar_module.lengthscale.min().item() >= 0.0249


def test_the_loops_body_may_predict():
    (model, mll), (_, undisturbed) = zoo.build("normalized"), zoo.build("normalized")
    for _ in safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 3):
        zoo.predict(model)
    list(safefit.train_steps(undisturbed, torch.optim.Adam(undisturbed.parameters()), 3))
    assert_same_parameters(mll, undisturbed)


def test_a_nan_loss_ends_the_loop():
    model, mll = zoo.build("plain")
    zoo.sabotage(model, 2, lambda mean: mean * torch.nan)
    with pytest.warns(RuntimeWarning, match="stopped at step 2"):
        assert len(list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 50))) == 2
    assert safefit.report(mll).status == "failed"


def test_bad_arguments_fail_at_the_call():
    _, mll = zoo.build("plain")
    optimizer = torch.optim.Adam(mll.parameters())
    with pytest.raises(TypeError, match="torch optimiser"):
        safefit.train_steps(mll, torch.optim.Adam, 1)
    with pytest.raises(ValueError, match="negative"):
        safefit.train_steps(mll, optimizer, -1)
    with pytest.raises(ValueError, match="none of this model's"):
        safefit.train_steps(zoo.build("plain")[1], optimizer, 1)
    with pytest.raises(ValueError, match="memory_limit"):
        safefit.train_steps(mll, optimizer, 1, memory_limit="lots")


def by_hand(model, mll, optimizers, batches, steps):
    losses = []
    for index in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        x, y = batches[index % len(batches)]
        outputs = model(*[x] * len(getattr(model, "models", [model])))
        (loss := -mll(outputs, [y] * len(outputs) if isinstance(outputs, list) else y)).backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def a_list(X, Y):
    mll = zoo.variational_list(zoo.plain_variational(X, Y), zoo.plain_variational(X, Y, inducing=5))
    return mll.model, mll, [torch.optim.Adam(mll.parameters(), lr=0.1)]


def a_network(X, Y):
    model, mll = zoo.deep_kernel(X, Y)
    return model, mll, [torch.optim.Adam([*model.parameters(), *mll.likelihood.parameters()], lr=0.1)]


def two_optimizers(X, Y):
    model, mll = zoo.plain_variational(X, Y, distribution=NaturalVariationalDistribution)
    hyperparameters = [*model.hyperparameters(), *mll.likelihood.parameters()]
    return model, mll, [NGD(model.variational_parameters(), len(X), lr=0.1), torch.optim.Adam(hyperparameters, lr=0.1)]


@pytest.mark.filterwarnings("error:.*no gradient")
@pytest.mark.parametrize("build", [a_list, a_network, two_optimizers])
def test_it_trains_what_the_optimisers_hold_and_resumes(build, tmp_path):
    X, Y = zoo.data()
    batches = list(zip(X.split(8), Y[:, 0].split(8), strict=True))
    torch.manual_seed(0)
    expected_model, expected_mll, optimizers = build(X, Y)
    expected = by_hand(expected_model, expected_mll, optimizers, batches, 5)

    losses = []
    for steps in (2, 5):
        torch.manual_seed(0)
        model, mll, optimizers = build(X, Y)
        loop = safefit.train_steps(mll, optimizers, steps, batches, model=model, checkpoint=tmp_path / "fit")
        losses += [step.loss for step in loop]
    assert losses == pytest.approx(expected)
    assert_same_parameters(model, expected_model)
    assert_same_parameters(mll, expected_mll)


def test_a_parameter_without_a_gradient_is_named_once():
    X, Y = zoo.data()
    model, mll = zoo.deep_kernel(X, Y)
    model.gp_layer.spare, model.gp_layer.frozen = torch.nn.Parameter(X[0]), torch.nn.Parameter(X[0], False)
    optimizer = torch.optim.Adam([{"params": mll.parameters()}, {"params": model.features.parameters()}])
    with pytest.warns(UserWarning, match="no gradient") as caught:
        list(safefit.train_steps(mll, optimizer, 3, [(X, Y)]))
    (text,) = (str(warning.message) for warning in caught)
    assert "model.spare; one of shape (2, 2) in group 1; one of shape (2,) in group 1." in text
    assert "model=" in text


def test_the_body_may_evaluate_a_wrapper_and_a_frozen_layer_stays_so():
    X, Y = zoo.data()
    model, mll = zoo.deep_kernel(X, Y, torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)))
    model.features[0].eval()
    for _ in safefit.train_steps(mll, torch.optim.Adam(model.parameters()), 3, [(X, Y)], model=model):
        safefit.predict(mll, X)
    assert [int(layer.num_batches_tracked) for layer in model.features] == [0, 3]
    for _ in safefit.train_steps(mll, torch.optim.Adam(model.parameters()), 2, [(X, Y)]):
        model.eval()
    assert int(model.features[1].num_batches_tracked) == 5


def test_the_members_of_a_list_get_the_same_batches_from_a_generator():
    X, Y = zoo.data()
    batches, losses = list(zip(X.split(5), Y[:, 0].split(5), strict=True)), []
    for loader in (batches, iter(batches)):
        torch.manual_seed(0)
        _, mll, optimizers = a_list(X, Y)
        losses.append([step.loss for step in safefit.train_steps(mll, optimizers, 4, loader)])
    assert losses[0] == losses[1]
