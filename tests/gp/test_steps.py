import functools

import pytest
import torch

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
