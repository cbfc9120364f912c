import contextlib
import itertools
import os
import warnings
from unittest import mock

import gpytorch
import pytest
import torch
from botorch.exceptions import OptimizationWarning
from botorch.models import transforms
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import safefit
from tests.support import zoo
from tests.support.ranks import Ranks

X, Y = zoo.data(120)
SHARDS = [slice(0, 90), slice(90, 120)]
pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with contextlib.closing(Ranks(tmp_path_factory.mktemp("ranks"))) as started:
        yield started


def values(mll):
    return torch.cat([parameter.detach().ravel() for parameter in mll.parameters()])


def assert_as_alone(results, expected, tolerance):
    assert not any(isinstance(result, BaseException) for result in results), results
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)


def shard(rank):
    return DataLoader(TensorDataset(X[SHARDS[rank]], Y[SHARDS[rank]]), 20, generator=torch.Generator())


def joined_shards():
    steps = itertools.zip_longest(list(shard(0)), list(shard(1)))
    return [[torch.cat(column) for column in zip(*filter(None, step), strict=True)] for step in steps]


def steps(mll, count, loader=None, **options):
    return safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), 0.05), count, loader, **options)


def once_out_of_memory(model, call):
    fails = iter([True])

    def effect(mean):
        if next(fails, False):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return mean

    zoo.sabotage(model, call, effect)


@pytest.mark.parametrize("short_of_memory", [False, True])
def test_unequal_shards_take_the_steps_of_one_process(short_of_memory, ranks):
    def train(rank, group, batches=None):
        model, mll = zoo.plain_variational(X, Y)
        if short_of_memory and rank == 1:
            once_out_of_memory(model, 3)
        losses = [step.loss for step in steps(mll, 12, batches or shard(rank), process_group=group)]
        assert group is None or len(safefit.report(mll).fallbacks) == short_of_memory
        return torch.cat([values(mll), torch.tensor(losses)])

    batches = joined_shards()
    torch.manual_seed(0)
    expected = train(0, None, batches)
    assert_as_alone(ranks.run(train), expected, 1e-7)


def test_the_closed_form_does_not_depend_on_the_shards(ranks):
    def fit(rank, group):
        own = slice(None) if group is None else SHARDS[rank]
        model, mll = zoo.botorch_variational(X[rank:], Y[rank:], 5, outcome_transform=transforms.Standardize(1))
        mll.num_data = 120
        loader = DataLoader(TensorDataset(X[own], Y[own]), 16, shuffle=True)
        safefit.fit_gpytorch_mll(mll, data_loader=loader, process_group=group)
        return zoo.predict(model)

    assert_as_alone(ranks.run(fit), fit(0, None), 2e-3)


def test_a_default_stochastic_fit_stops_together(ranks):
    def fit(rank, group):
        model, mll = zoo.plain_variational(X, Y, likelihood=gpytorch.likelihoods.BernoulliLikelihood())
        model.covar_module.requires_grad_(False)
        dataset = TensorDataset(X, (Y > 1).double())
        loader = DataLoader(dataset, 60, sampler=DistributedSampler(dataset))
        safefit.fit_gpytorch_mll(mll, data_loader=loader, process_group=group)
        return (model.eval()(X).mean > 0) == (Y[:, 0] > 1), values(mll)

    (right, first), (_, second) = ranks.run(fit)
    assert torch.equal(first, second)
    assert right.float().mean() > 0.7


KERNELS = {
    "fused": lambda: gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel()),
    "autograd": lambda: gpytorch.kernels.RQKernel(),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_matrix_free_ranks_share_the_tiles(kernel, ranks):
    def train(rank, group):
        _, mll = zoo.plain(*zoo.data(700), kernel=KERNELS[kernel]())
        with gpytorch.settings.max_cholesky_size(100), gpytorch.settings.fast_computations(log_prob=True):
            loop = safefit.train_steps(mll, torch.optim.SGD(mll.parameters(), 0.5), 3, process_group=group)
            losses = [step.loss for step in loop]
        assert "matrix-free" in safefit.report(mll).strategy
        return torch.cat([values(mll), torch.tensor(losses)])

    assert_as_alone(ranks.run(train), train(0, None), 1e-6)


@pytest.mark.parametrize("name", ["single task", "two outputs", "list", "variational"])
def test_models_that_hold_their_data(name, ranks):
    def fit(rank, group):
        _, mll = zoo.build(name)
        settings = {"options": {"maxiter": 5}}
        return values(safefit.fit_gpytorch_mll(mll, optimizer_kwargs=settings, process_group=group))

    assert_as_alone(ranks.run(fit), fit(0, None), 1e-6)


@pytest.mark.parametrize("timeout", [None, 0])
def test_newton_steps_end_together_also_when_one_ranks_time_is_up(timeout, ranks, tmp_path):
    def fit(rank, group):
        _, mll = zoo.build("two outputs")
        settings, path = {"timeout_sec": None if group and not rank else timeout}, group and tmp_path / "fit"
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs=settings, checkpoint=path, process_group=group)
        assert "Newton" in safefit.report(mll).strategy
        return values(mll)

    assert_as_alone(ranks.run(fit), fit(0, None), 1e-6)


def test_one_ranks_stopping_rule_stops_all(ranks):
    def fit(rank, group):
        _, mll = zoo.plain_variational(X, Y)
        calls = itertools.count(1)
        settings = {"stopping_criterion": lambda _: next(calls) == 50 - 43 * rank}
        safefit.fit_gpytorch_mll(mll, data_loader=shard(rank), optimizer_kwargs=settings, process_group=group)
        return safefit.report(mll).steps, values(mll).tolist()

    first, second = ranks.run(fit)
    assert first == second
    assert first[0] == 7


def test_only_the_first_rank_saves_and_all_resume(ranks, tmp_path):
    def train(rank, group, until, name):
        _, mll = zoo.plain_variational(X, Y)
        loader = DataLoader(shard(rank).dataset, 20, shuffle=True)
        for step in steps(mll, 9, loader, checkpoint=None if rank else tmp_path / f"{name}0", process_group=group):
            if step.index == until:
                break
        return values(mll)

    expected, _ = ranks.run(train, None, "whole")
    ranks.run(train, 3, "parts")
    assert_as_alone(ranks.run(train, None, "parts"), expected, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["parts0", "whole0"]


def test_one_ranks_warning_restarts_all(ranks):
    def fit(rank, group):
        first_steps = []

        def callback(_, result):
            first_steps.extend([1] * (result.step == 1))
            if rank and len(first_steps) == 1:
                warnings.warn("Try again.", OptimizationWarning, stacklevel=1)

        _, mll = zoo.build("single task")
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"callback": callback}, process_group=group)
        return len(first_steps), values(mll).tolist()

    first, second = ranks.run(fit)
    assert (first, first[0]) == (second, 2)


def test_parameters_outside_the_model_stay_the_same(ranks):
    def train(rank, group):
        model, mll = zoo.plain_variational(X, Y)
        offset = torch.randn((), dtype=X.dtype, requires_grad=True)
        zoo.sabotage(model, 0, lambda mean: mean + offset)
        list(
            safefit.train_steps(
                mll, torch.optim.SGD([offset, *mll.parameters()], 0.1), 3, shard(rank), process_group=group
            )
        )
        return offset.item()

    first, second = ranks.run(train)
    assert first == second


def own_transforms(rank, group):
    model, mll = zoo.botorch_variational(X, Y + rank, outcome_transform=transforms.Standardize(1))
    safefit.fit_gpytorch_mll(mll, process_group=group)
    return model


def bad_batch(rank, group):
    batches = [(X, Y), (X, Y / (1 - rank))]
    list(steps(zoo.plain_variational(X, Y)[1], 5, batches, process_group=group))


def bad_argument(rank, group):
    safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1], memory_limit="lots" if rank else None, process_group=group)


def bad_body(rank, group):
    for step in steps(zoo.plain(X, Y)[1], 5, process_group=group):
        1 / (step.index - 2 if rank else 1)


def other_data(rank, group):
    safefit.fit_gpytorch_mll(zoo.plain(X, Y + rank)[1], process_group=group)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (bad_batch, "Rank 1 failed.*Batch 1 of data_loader"),
        (bad_argument, "Rank 1 failed.*memory_limit"),
        (bad_body, "Rank 1 left the loop after 3 steps"),
        (own_transforms, "in their own way"),
        (other_data, "all its data on every rank"),
    ],
)
def test_a_failure_reaches_the_other_rank(job, message, ranks):
    first, second = ranks.run(job)
    assert isinstance(second, Exception)
    with pytest.raises((RuntimeError, ValueError), match=message):
        raise first


def test_ranks_share_the_budget_of_one_card_and_not_of_two(ranks):
    def budget(rank, group, cards):
        from safefit._gp import training

        with (
            mock.patch.object(training, "physical_device", return_value=cards[rank]),
            mock.patch.object(type(training.pool_of(torch.device("cpu"))), "free", return_value=2**30),
        ):
            _, mll = zoo.plain(X, Y)
            list(steps(mll, 1, memory_limit=1.0, process_group=group))
        return safefit.report(mll).limit_bytes

    assert ranks.run(budget, "aa") == [2**29] * 2
    assert ranks.run(budget, "ab") == [2**30] * 2


def test_a_collectives_own_error_is_not_blamed_on_another_rank(ranks):
    def fit(rank, group):
        with mock.patch.object(torch.distributed, "all_reduce", side_effect=RuntimeError("an illegal memory access")):
            list(steps(zoo.plain(X, Y)[1], 1, process_group=group))

    assert [str(error) for error in ranks.run(fit)] == ["an illegal memory access"] * 2


def test_a_dead_rank_is_an_error(ranks):
    """This must be the last test that uses the ranks."""

    def train(rank, group):
        for _ in steps(zoo.plain(X, Y)[1], 5, process_group=group):
            if rank:
                os._exit(1)

    first, second = ranks.run(train)
    assert ("Another rank has died" in str(first), second) == (True, None)


def test_something_else_than_a_group():
    with pytest.raises(TypeError, match="torchrun"):
        safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1], process_group="world")
