"""What any release stored must open in every later one. Only public names and the file format are used here."""

import gzip
import json
import pathlib
import pickle
import shutil

import pytest
import torch
import xgboost

import safefit
from tests.fixtures import checkpoints, jobs
from tests.fixtures.checkpoints import ESTIMATORS, GPS, JOBS, outcome
from tests.fixtures.fields import fields_of, predictions_of
from tests.support.tools import python
from tests.support.versions import has, needs

FIXTURES = pathlib.Path(jobs.__file__).parent
pytestmark = needs(xgboost="3.2", gpytorch="1.15.2")  # They were written with these, which older ones cannot read.


def stored(suffix):
    return pytest.mark.parametrize(
        "path", sorted(FIXTURES.glob(f"*/*{suffix}")), ids=lambda path: f"{path.parent.name}-{path.stem}"
    )


def expected(path):
    return pytest.approx(json.loads(path.with_name("expected.json").read_text())[path.stem], rel=1e-6)


@stored(".ckpt")
def test_a_checkpoint_resumes_to_the_unbroken_result(path, tmp_path):
    model = jobs.JOBS[path.stem](7, shutil.copy(path, tmp_path))
    assert safefit.report(model).resumed_at == 4
    assert jobs.predictions(model) == expected(path)


@stored(".pickle")
def test_a_pickle_opens_with_its_report(path):
    model = pickle.loads(path.read_bytes())
    assert jobs.predictions(model) == expected(path)
    assert safefit.report(model).to_dict()["steps"] == 7


PICKLES, CHECKPOINTS = FIXTURES / "format_1" / "pickles", FIXTURES / "format_1" / "checkpoints"
PICKLED, UNBROKEN = (json.loads((folder / "expected.json").read_text()) for folder in (PICKLES, CHECKPOINTS))


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_opens_whole_and_can_be_pickled_again(name):
    item = pickle.loads(gzip.decompress((PICKLES / f"{name}.pickle.gz").read_bytes()))
    for each in (item, pickle.loads(pickle.dumps(item))):
        assert fields_of(each) == PICKLED[name]["fields"]
        assert predictions_of(each) == pytest.approx(PICKLED[name]["predictions"], rel=1e-6, abs=1e-8)


def test_a_pickle_opens_where_it_is_the_first_mention_of_safefit():
    names = sorted(PICKLED, key=lambda name: name.startswith("gp_"))  # The others go before BoTorch is loaded.
    printed = python(f"""
        import gzip, json, pickle, sys
        from tests.fixtures.fields import fields_of

        for name in {names}:
            for module in [module for module in sys.modules if module.split(".")[0] == "safefit"]:
                del sys.modules[module]
            item = pickle.load(gzip.open({str(PICKLES)!r} + f"/{{name}}.pickle.gz"))
            assert ("safefit" if name.startswith("gp_") else "botorch") not in sys.modules, name
            print(json.dumps(fields_of(item)))
    """)
    assert [json.loads(line) for line in printed.splitlines()] == [PICKLED[name]["fields"] for name in names]


def content_of(name, state):
    return gzip.decompress((CHECKPOINTS / f"{name}-{state}.ckpt.gz").read_bytes())


def saved_by(name, state):
    return checkpoints.parsed(content_of(name, state))


@pytest.fixture
def resume(tmp_path):
    """Runs a job from one of its stored files, or from what an edit makes of it."""

    def run(name, state, edit=None):
        path, saved = tmp_path / "fit.ckpt", saved_by(name, state)
        path.write_bytes(content_of(name, state))
        if edit is not None:
            edit(saved)
            checkpoints.write(saved, path)
        result = JOBS[name].run(path)
        assert safefit.report(result["mll"] if name in GPS else result).resumed_at == saved["progress"]["steps"]
        return result

    return run


def assert_ends_as_the_release_did(result, name):
    numbers = {key: pytest.approx(v, rel=1e-6, abs=1e-8) for key, v in UNBROKEN[name].items() if isinstance(v, list)}
    assert outcome(result) == UNBROKEN[name] | numbers


def spoil_the_means(saved):
    """Any training would move them back."""
    for name, tensor in saved["payload"]["modules"].items():
        if name.endswith("raw_constant"):
            tensor.fill_(7.0)


def means_of(module):
    return {parameter.item() for name, parameter in module.named_parameters() if name.endswith("raw_constant")}


@pytest.mark.parametrize("name", JOBS)
def test_a_finished_checkpoint_returns_its_result(name, resume):
    assert_ends_as_the_release_did(resume(name, "finished"), name)


@pytest.mark.parametrize("name", GPS)
def test_a_finished_gp_is_not_trained_again(name, resume):
    assert means_of(resume(name, "finished", spoil_the_means)) == {7.0}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_finished_trees_are_not_grown_again(name, resume):
    def mark(saved):
        booster = xgboost.Booster(model_file=bytearray(saved["payload"]))
        booster.set_attr(origin="the file")
        saved["payload"] = booster.save_raw("ubj")

    model = resume(name, "finished", mark)
    assert model.get_booster().attr("origin") == "the file"
    assert model.get_booster().num_boosted_rounds() == saved_by(name, "finished")["progress"]["steps"]


# The user chose these optimisers, or they are upstream's, so no later release may take another path.
EXACT = ["scheduled", "plateau", "botorch_adam", "steps_lbfgs", "steps_with_other_parameters"]
EXACT += ["transforms_loader", "transforms_held", "regressor", "ranker"]
EXACT += [] if has(xgboost="3.3") else ["classifier"]  # Later releases grow other trees for several classes.


@pytest.mark.parametrize("name", EXACT)
def test_an_interrupted_fit_ends_on_the_numbers_of_an_unbroken_one(name, resume):
    assert saved_by(name, "interrupted")["progress"]["steps"] < UNBROKEN[name]["steps"]
    assert_ends_as_the_release_did(resume(name, "interrupted"), name)


@pytest.mark.parametrize("name", [name for name in GPS if name not in EXACT])
def test_an_interrupted_default_fit_ends_no_worse_than_an_unbroken_one(name, resume):
    result = resume(name, "interrupted")
    report = safefit.report(result["mll"])
    assert report.status in ("finished", "stopped")
    assert report.loss < saved_by(name, "finished")["payload"]["loss"] + 0.05
    assert {parameter.dtype for parameter in result.parameters()} == {torch.float64}


def test_a_list_does_not_fit_its_finished_member_again(resume):
    first, second = resume("scipy_list", "interrupted", spoil_the_means)["model"].models
    assert means_of(first) == {7.0}
    assert means_of(second) != {7.0}


def changed(*keys, to):
    """An edit of one value in a GP's payload. `to` maps the old value to the new."""

    def edit(saved):
        holder = saved["payload"]
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = to(holder[keys[-1]])

    return edit


def doubled(key):
    return lambda states: {index: state | {key: 2 * state[key]} for index, state in states.items()}


STEPS, STAGES, LOOP = ("entries", "steps of mll"), ("entries", "stages of mll"), ("entries", "optimizer")
OPTIMIZER = (*STEPS, "optimizer", "state")
DEFAULT_EDITS = {
    "moments": changed(*OPTIMIZER, "adam", "state", to=doubled("exp_avg")),
    "step size": changed(*OPTIMIZER, "param_groups", 0, "lr", to=lambda lr: lr / 2),
    # The window that the file has begun then ends as a plateau, which lowers the step size.
    "plateau": changed(*STEPS, "criterion", "previous", to=lambda _: -1e9),
}
EDITS = {
    "default_adam": DEFAULT_EDITS,
    "default_natural": DEFAULT_EDITS,
    "scheduled": {
        "momentum": changed(*OPTIMIZER, "state", to=doubled("momentum_buffer")),
        "scheduler": changed(*STEPS, "scheduler", "last_epoch", to=lambda epoch: epoch + 1),
    },
    "plateau": {"plateaus": changed(*STEPS, "criterion", "plateaus", to=lambda count: count - 1)},
    "botorch_adam": {
        "moments": changed(*OPTIMIZER, "state", to=doubled("exp_avg")),
        "stopping rule": changed(*STEPS, "criterion", to=lambda _: {}),
    },
    "steps_lbfgs": {"curvature": changed(*LOOP, "state", "state", to=doubled("H_diag"))},
    "steps_with_other_parameters": {
        "moments": changed(*LOOP, "state", "state", to=doubled("exp_avg")),
        "other parameters": changed(*LOOP, "other parameters", 0, to=lambda weight: 2 * weight),
    },
    "closed_form": {
        "stage": changed(*STAGES, "stage", to=lambda stage: stage - 1),
        "allowance": changed(*STAGES, "allowance", to=lambda _: 0.0),
    },
    "transforms_closed_form": {"allowance": changed(*STAGES, "allowance", to=lambda _: 0.0)},
    "scipy_botorch": {"start": spoil_the_means},
    "scipy_plain": {"start": spoil_the_means},
}


@pytest.mark.parametrize("name", EDITS)
def test_a_resumed_fit_depends_on_each_part_of_its_saved_state(name, resume):
    def ending(edit):
        return outcome(resume(name, "interrupted", edit))["parameters"]

    unedited = ending(None)
    assert ending(lambda saved: None) == unedited, "without an edit, a rewritten file must end the same"
    assert [part for part, edit in EDITS[name].items() if ending(edit) == unedited] == []


def test_early_stopping_goes_on_from_the_saved_scores(resume):
    def improve_the_last(saved):
        saved["progress"]["scores"]["validation_0"]["mlogloss"][-1] = 0.0

    model = resume("classifier", "interrupted", improve_the_last)
    assert (model.best_iteration, model.best_score) == (2, 0.0)
    assert safefit.report(model).steps == UNBROKEN["classifier"]["steps"] + 2


def names_in(item, path=()):
    """The path of every key, and of the strings by which a saved optimiser is recognised."""
    if path[-1:] == ("kinds",):
        yield (*path, *item)
    elif isinstance(item, dict | list | tuple):
        for key, value in item.items() if isinstance(item, dict) else ((..., each) for each in item):
            yield (inner := (*path, key if isinstance(key, str) else ...))
            yield from names_in(value, inner)


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_written_today_has_every_stored_name(name, tmp_path):
    """A label that only one side has is passed over, so to reword one turns its check off in silence."""
    JOBS[name].run(tmp_path / "fit.ckpt")
    today = set(names_in(checkpoints.parsed((tmp_path / "fit.ckpt").read_bytes())))
    for path in CHECKPOINTS.glob(f"{name}-*"):
        lost = set(names_in(checkpoints.parsed(gzip.decompress(path.read_bytes())))) - today
        assert lost <= {("model", "enable_categorical")}  # That check is off on purpose: it shapes no tree.


def test_every_job_has_its_files():
    states = {name: ["finished", "interrupted"] if job.is_midway else ["finished"] for name, job in JOBS.items()}
    assert {path.name for path in CHECKPOINTS.glob("*.gz")} == {f"{n}-{s}.ckpt.gz" for n in JOBS for s in states[n]}
