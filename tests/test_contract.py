"""The public names and signatures, and the direction of imports. A release may add, and never take away."""

import dataclasses
import importlib
import inspect
import pickle

import pytest
import xgboost

import safefit
import safefit.xgboost
from safefit import Plan, Prediction, Report, Step

SAVING = "checkpoint=None, checkpoint_every=None"
SIGNATURES = {
    "fit_gpytorch_mll": "(mll, closure=None, optimizer=None, closure_kwargs=None, optimizer_kwargs=None, *, "
    f"data_loader=None, memory_limit=None, to_cpu=True, progress='auto', {SAVING}, process_group=None, "
    "model=None, **kwargs)",
    "train_steps": f"(mll, optimizer, steps, data_loader=None, memory_limit=None, *, {SAVING}, "
    "process_group=None, model=None)",
    "torch_minimize": "(closure, parameters, bounds=None, callback=None, optimizer=<class 'torch.optim.adam.Adam'>, "
    "scheduler=None, step_limit=None, timeout_sec=None, stopping_criterion=None)",
    "predict": "(model, X, observation_noise=False, variance=True, memory_limit=None, *, progress='auto', "
    "method=None, out=None)",
    "sample": "(model, X, n_samples=1, *, observation_noise=False, generator=None, memory_limit=None)",
    "install": "(memory_limit=None)",
    "uninstall": "()",
    "plan": "(model, X=None, y=None, memory_limit=None, *, eval_set=None)",
    "to_cpu": "(model, copy=False, *, plain=False)",
    "release": "(*models)",
    "scope": "()",
    "report": "(model)",
    "isolated": "(function, *args, memory_limit=None, timeout=None)",
    "MemoryBudgetError": "(needed, allowed, remedy)",
}
ESTIMATORS = ["XGBClassifier", "XGBRFClassifier", "XGBRFRegressor", "XGBRanker", "XGBRegressor"]
BOTORCHS = {
    "optimize_acqf": "botorch.optim.optimize",
    "optimize_acqf_discrete": "botorch.optim.optimize",
    "optimize_acqf_list": "botorch.optim.optimize",
    "optimize_acqf_mixed": "botorch.optim.optimize",
    "optimize_acqf_mixed_alternating": "botorch.optim.optimize_mixed",
    "MaxPosteriorSampling": "botorch.generation.sampling",
    "ConstrainedMaxPosteriorSampling": "botorch.generation.sampling",
}
FIELDS = {
    Step: "index loss",
    Prediction: "mean variance",
    Plan: "strategy details device estimated_bytes limit_bytes fallbacks",
    Report: "strategy device status stop_reason steps loss seconds peak_bytes kept_bytes limit_bytes fallbacks holders "
    "resumed_at fallback_seconds details",
}


def parameters(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


def test_the_public_names():
    assert sorted(safefit.__all__) == sorted(
        [*SIGNATURES, *ESTIMATORS, *(kind.__name__ for kind in FIELDS), *BOTORCHS, "FallbackWarning"]
    )
    assert [name for name in dir(safefit) if not name.startswith("_")] == sorted(safefit.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert str(inspect.Signature(parameters(getattr(safefit, name)))) == SIGNATURES[name]


@pytest.mark.parametrize("kind", FIELDS)
def test_fields_of_results(kind):
    assert [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"] == FIELDS[kind].split()


@pytest.mark.parametrize("name", BOTORCHS)
def test_drop_ins_add_to_botorchs_signatures(name):
    ours, theirs = (parameters(getattr(home, name)) for home in (safefit, importlib.import_module(BOTORCHS[name])))
    assert [each for each in ours if each.name != "memory_limit"] == theirs
    assert inspect.Parameter("memory_limit", inspect.Parameter.KEYWORD_ONLY, default=None) in ours


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_add_to_upstreams_parameters(name):
    ours, theirs = getattr(safefit, name), getattr(xgboost, name)
    assert ours().get_params() == theirs().get_params() | {"memory_limit": None, "to_cpu": True}
    assert ", ".join(map(str, parameters(ours.fit))) == ", ".join([*map(str, parameters(theirs.fit)), SAVING]).replace(
        " y,", " y=None,"
    )


@pytest.mark.parametrize(
    ("name", "added"), [("train", "memory_limit checkpoint checkpoint_every"), ("cv", "memory_limit")]
)
def test_the_native_api_adds_to_upstreams_parameters(name, added):
    ours, theirs = (inspect.signature(getattr(home, name)).parameters for home in (safefit.xgboost, xgboost))
    assert [ours[each].default for each in added.split()] == [None] * len(added.split())
    shared = [each for each in theirs if each != "feval"]  # Removed in XGBoost 3.0, and passed on before that.
    assert [ours[each].default for each in shared] == [theirs[each].default for each in shared]


def test_pickles_name_only_public_names():
    named = [getattr(safefit, name) for name in safefit.__all__]
    assert b"safefit._" not in (stored := pickle.dumps([*named, Step(0, 1.0), Plan("", "", "cpu", 1, 2)]))
    assert pickle.loads(stored)[:-2] == named
