"""Each private name of GPyTorch and BoTorch that safefit uses still means what safefit takes it to mean."""

import ast
import copy
import gc
import importlib
import pathlib
import pickle
import re
import sys

import botorch
import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Standardize
from botorch.utils.types import DEFAULT
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator.operators import DiagLinearOperator

from safefit._gp.upstream import caches, fitting, private
from safefit._gp.upstream.strategy import predicting_by
from safefit._gp.upstream.view import view_of
from tests.support import exact, zoo
from tests.support.tools import ROOT
from tests.support.versions import has

X, Y = zoo.data()

# What safefit reads of torch and of the standard library, which is not this package's business.
NOT_THEIRS = {
    "_base",
    "_buffers",
    "_forward_pre_hooks",
    "_modules",
    "_parameters",
    "_replace",
    "_transform",
    "_BatchNorm",
}


def private_names_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("safefit"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_private_names_are_used_under_upstream_only():
    found = {}
    for path in [*(ROOT / "safefit/_gp").rglob("*.py"), *(ROOT / "safefit/_torch").rglob("*.py")]:
        own = set(re.findall(r"(?:self\.|def |class )(_\w+)", path.read_text()))
        names = {name for name in private_names_in(path) if re.fullmatch(r"_[A-Za-z]\w+", name)} - own - NOT_THEIRS
        found |= dict.fromkeys(names, path) if "upstream" not in path.parts or "_memoize_cache" in names else {}
    assert "_memoize_cache" in found
    theirs = "".join(
        path.read_text()
        for package in (gpytorch, botorch)
        for path in pathlib.Path(package.__file__).parent.rglob("*.py")
    )
    strays = {name: path.name for name, path in found.items() if "upstream" not in path.parts}
    assert {name: where for name, where in strays.items() if re.search(rf"\b{name}\b", theirs)} == {}


def test_the_base_classes():
    model, mll = zoo.build("plain variational")
    assert isinstance(mll, private.ApproximateMLL)
    assert not isinstance(zoo.build("plain")[1], private.ApproximateMLL)
    assert isinstance(model.variational_strategy, private.VariationalStrategyBase)
    assert isinstance(likelihoods.MultitaskGaussianLikelihood(2), private.GaussianLikelihoodBase)
    assert isinstance(likelihoods.BernoulliLikelihood(), private.OneDimensionalLikelihood)
    assert not isinstance(likelihoods.SoftmaxLikelihood(2, 2), private.OneDimensionalLikelihood)


def test_a_strategys_q_and_jitter():
    strategy = zoo.build("plain variational")[0].variational_strategy
    assert isinstance(private.q_of(strategy), private.VariationalDistribution)
    assert private.q_of(strategy).variational_mean.shape == (8,)
    assert private.q_of(strategy.model) is private.own_jitter(strategy) is None
    strategy.jitter_val = 0.5
    assert private.own_jitter(strategy) == 0.5


def test_priors_and_added_losses():
    model, mll = zoo.build("priors")
    kernel = model.covar_module
    assert len(private.own_priors(kernel)) == 2
    assert private.own_priors(model) == []
    expected = sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in model.named_priors())
    torch.testing.assert_close(private.with_priors(mll, torch.zeros((), dtype=X.dtype), ()), expected)
    penalised = exact.build("added loss", 10).model
    assert (private.has_added_loss(penalised), private.has_added_loss(model)) == (True, False)


def test_a_priors_density_without_its_check():
    prior = gpytorch.priors.LogNormalPrior(0.0, 1.0, validate_args=True)
    assert private.unchecked_log_prob(prior, torch.tensor(2.0)) == prior.log_prob(torch.tensor(2.0))
    assert private.unchecked_log_prob(prior, torch.tensor(-2.0)).isnan()
    with pytest.raises(ValueError, match="support"):
        prior.log_prob(torch.tensor(-2.0))


def test_noise_and_the_order_of_tasks():
    likelihood = likelihoods.MultitaskGaussianLikelihood(2, has_global_noise=False)
    likelihood.task_noises = torch.tensor([1.0, 2.0])
    assert private.noise_variances(likelihood, torch.Size([2, 2]), {}).tolist() == pytest.approx([1, 2, 1, 2])
    for order in (True, False):
        distribution = MultitaskMultivariateNormal(torch.zeros(3, 2), torch.eye(6), interleaved=order)
        assert private.is_interleaved(distribution) is order


def test_botorchs_flags():
    model = zoo.BOTORCH["normalized"](5 * X, Y)[0]
    assert private.raw_train_inputs(model) is None
    assert torch.equal(private.raw_train_inputs(model.eval()), 5 * X)
    assert (private.is_batched(zoo.build("two outputs")[0]), private.is_batched(model)) == (True, False)
    assert not private.is_ensemble(model)
    assert "ensemble saas" not in zoo.EVERY or private.is_ensemble(zoo.build("ensemble saas")[0])
    assert (private.is_linear(model.outcome_transform), private.is_linear(Log())) == (True, False)
    assert (private.has_statistics(model.outcome_transform), private.has_statistics(Standardize(1))) == (True, False)
    assert (private.is_default_marker(DEFAULT), private.is_default_marker(None)) == (True, False)


@pytest.mark.parametrize("name", ["single task", "plain variational", "sgpr"])
def test_dropped_caches_leave_no_graph_behind(name):
    model = zoo.build(name)[0]
    model(*getattr(model, "train_inputs", None) or [X])
    zoo.predict(model)
    caches.drop_caches(model)
    assert getattr(model, "prediction_strategy", None) is None
    torch.testing.assert_close(zoo.predict(copy.deepcopy(model)), zoo.predict(model))


def test_gpytorch_empties_the_cache_that_safefit_shares():
    strategy = zoo.build("plain variational")[0].variational_strategy.eval()
    caches.cache_of(strategy)["ours"] = 1
    assert caches.cache_of(strategy.train()) == {}


def test_a_variational_fantasy_is_recognised():
    model, mll = zoo.build("plain variational")
    model.likelihood = mll.likelihood
    model(X)
    assert caches.is_variational_fantasy(model.eval().get_fantasy_model(X[:2], Y[:2, 0]))
    assert not caches.is_variational_fantasy(zoo.build("plain")[0])


def test_orphaned_strategies_are_found():
    gc.collect()
    caches.free_orphaned_strategies()
    with gpytorch.settings.detach_test_caches(False):
        zoo.predict(model := zoo.build("plain")[0])
    assert not caches.free_orphaned_strategies()
    model.prediction_strategy = None
    assert caches.free_orphaned_strategies()


def test_an_exact_gp_asks_its_strategy_for_the_posterior():
    class Lender:
        def posterior(self, model, inputs, kwargs):
            mean = torch.full_like(inputs[0][:, 0], 7)
            return gpytorch.distributions.MultivariateNormal(mean, DiagLinearOperator(torch.ones_like(mean)))

    model, points = zoo.build("plain")[0].eval(), X[:3] + 1
    with predicting_by(model, Lender()):
        assert model(points).mean.tolist() == [7, 7, 7]
        others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.get_fantasy_model(points, X[:3, 0])]
    assert model.prediction_strategy is None
    for each in (model, *others):
        assert type(each) is zoo.Exact
        assert each(points + 1).mean.max() < 7


@pytest.mark.filterwarnings("ignore")
def test_botorchs_loop_restarts_from_the_priors():
    def attempt(mll, closure=None):
        starts.append(mll.likelihood.noise.item())
        raise gpytorch.utils.errors.NotPSDError

    starts = []
    with pytest.raises(botorch.exceptions.ModelFittingError):
        fitting.fit_with_restarts(zoo.build("single task")[1], optimizer=attempt, max_attempts=3)
    assert len(set(starts)) == 3


def test_routines_of_a_models_own_are_found():
    assert view_of(zoo.build("custom fit")[1]).custom_fit is not None
    view = view_of(zoo.exact_mll(SingleTaskGP(X, Y)))
    assert (view.custom_fit, view.has_custom_loss, view.is_botorch) == (None, False, True)
    assert fitting.botorch_takes_custom_losses() == has(botorch="0.18")


def test_botorchs_loop_is_loaded_when_the_user_has_not(monkeypatch):
    monkeypatch.setattr(botorch, "fit", importlib.import_module("botorch.fit"))
    monkeypatch.delitem(sys.modules, "botorch.fit")  # BoTorch imports its modules lazily.
    assert not fitting.fit_with_restarts(zoo.build("single task")[1], optimizer=lambda *_, **__: None).training
