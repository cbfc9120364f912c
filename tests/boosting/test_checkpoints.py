import functools

import numpy as np
import pandas as pd
import pytest
import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import safefit
from safefit._boosting.checkpoint.store import BoosterCheckpoint
from tests.boosting.problems import SMALL, assert_same_trees, batches_of, force, table
from tests.support.versions import has

X, y = table(1000)
HELD_OUT = table(300, seed=1)
FRAME = pd.DataFrame({"a": X[:, 0], "c": pd.cut(X[:, 2], 5, labels=list("vwxyz"))})
LONG = SMALL | {"n_estimators": 12}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.ckpt"


class Crash(TrainingCallback):
    def __init__(self, at=None, error=ZeroDivisionError):
        self.at, self.error, self.seen = at, error, []

    def after_iteration(self, model, epoch, evals_log):
        self.seen.append(epoch)
        if epoch == self.at:
            raise self.error


def squared(labels, margins):
    return margins - labels, np.ones_like(labels)


CASES = {
    "plain": ("XGBRegressor", {}, (X, y), {}),
    "classes": ("XGBClassifier", {}, (X, np.digitize(y, [-1, 1])), {"sample_weight": abs(y)}),
    "categories": ("XGBRegressor", {"enable_categorical": True}, (FRAME, y), {"eval_set": [(FRAME[:99], y[:99])]}),
    "queries": ("XGBRanker", {}, (X, y > 0), {"qid": np.arange(1000) // 20}),
    "approx": ("XGBRegressor", {"tree_method": "approx", "objective": "reg:absoluteerror"}, (X, y), {}),
    "own objective": ("XGBRegressor", {"objective": squared}, (X, y), {}),
    "continued": ("XGBRegressor", {}, (X, y), {"xgb_model": xgboost.XGBRegressor(**SMALL).fit(*HELD_OUT)}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_fit_has_the_same_trees(case, path):
    name, parameters, data, options = CASES[case]
    expected = getattr(xgboost, name)(**LONG, **parameters).fit(*data, **options)
    with pytest.raises(ZeroDivisionError):
        getattr(safefit, name)(callbacks=[Crash(7)], **LONG, **parameters).fit(
            *data, checkpoint=path, checkpoint_every=3, **options
        )
    model = getattr(safefit, name)(callbacks=[watcher := Crash()], **LONG, **parameters)
    for resumed_at in (6, 12):
        model.fit(*data, checkpoint=path, **options)
        assert_same_trees(model, expected)
        np.testing.assert_array_equal(model.predict(data[0]), expected.predict(data[0]))
        assert (safefit.report(model).resumed_at, watcher.seen) == (resumed_at, list(range(6, 12)))


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_early_stopping_scores_and_schedules_go_on(by_callback, error, path, capsys):
    def fit(library, crash, **options):
        callbacks = [crash, LearningRateScheduler(lambda epoch: 0.9 / (1 + epoch / 9))]
        callbacks += [EarlyStopping(rounds=6, save_best=True)] * by_callback
        model = library.XGBRegressor(
            callbacks=callbacks, early_stopping_rounds=None if by_callback else 6, max_depth=3, n_jobs=1
        )
        return model.fit(X, y, eval_set=[(X, y), HELD_OUT], **options)

    expected = fit(xgboost, Crash())
    printed, crash_at = capsys.readouterr().out, expected.best_iteration + 3
    with pytest.raises(error):
        fit(safefit, Crash(crash_at, error), checkpoint=path, checkpoint_every=1 if error is ZeroDivisionError else 99)
    for _ in range(2):
        resumed = fit(safefit, Crash(), checkpoint=path)
        assert_same_trees(resumed, expected)
        assert (resumed.best_iteration, resumed.evals_result()) == (expected.best_iteration, expected.evals_result())
    assert capsys.readouterr().out == printed or not has(xgboost="3.2")  # Before, callbacks ran in any order.
    assert resumed.early_stopping_rounds == expected.early_stopping_rounds


def test_saving_changes_no_sampled_tree_and_more_rounds_go_on(path, monkeypatch):
    force(monkeypatch, "pages")
    parameters = SMALL | {"subsample": 0.5, "colsample_bynode": 0.5}
    model = safefit.XGBRegressor(**parameters).fit(batches_of(X, y), checkpoint=path, checkpoint_every=1)
    assert_same_trees(model, xgboost.XGBRegressor(**parameters).fit(X, y))
    model.set_params(n_estimators=6, memory_limit="1GiB").fit(X, y, checkpoint=path)
    assert (safefit.report(model).resumed_at, model.get_booster().num_boosted_rounds()) == (4, 6)


def test_a_forest_is_saved_when_it_ends(path):
    options = {"eval_set": [(X, y > 0)], "checkpoint": path}
    first, second = (safefit.XGBRFClassifier(**SMALL).fit(X, y > 0, **options) for _ in range(2))
    np.testing.assert_array_equal(second.predict_proba(X), first.predict_proba(X))
    assert (second.evals_result(), safefit.report(second).resumed_at) == (first.evals_result(), 1)


@pytest.mark.parametrize(
    ("parameters", "options", "cause"),
    [
        ({"max_depth": 3}, {}, r"another model \(max_depth: None against 3"),
        ({"huber_slope": 2}, {}, "another model.*huber_slope"),
        ({"n_estimators": 3}, {}, "more than n_estimators=3"),
        ({}, {"y": y[::-1]}, "other data"),
        ({}, {"X": np.where(X.max() == X, 0, X)}, "other data"),
        ({}, {"sample_weight": abs(y)}, "other data"),
        ({}, {"eval_set": [HELD_OUT]}, "other data"),
    ],
)
def test_another_fit_is_refused(parameters, options, cause, path):
    safefit.XGBRegressor(**SMALL).fit(X, y, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        safefit.XGBRegressor(**SMALL | parameters).fit(**{"X": X, "y": y, "checkpoint": path} | options)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"X": FRAME}, {"X": FRAME.assign(c=FRAME.c.cat.rename_categories(list("zyxwv")))}),
        ({"eval_set": [(X, y), HELD_OUT]}, {"eval_set": [HELD_OUT, (X, y)]}),
    ],
)
def test_other_categories_and_another_order_of_sets_are_refused(first, second, path):
    model, shared = safefit.XGBRegressor(enable_categorical=True, **SMALL), {"X": X, "y": y, "checkpoint": path}
    model.fit(**shared | first)
    with pytest.raises(ValueError, match="other data"):
        model.fit(**shared | second)


def test_more_patient_early_stopping_goes_on(path):
    def fit(library, rounds, **options):
        model = library.XGBRegressor(callbacks=[EarlyStopping(rounds=rounds)], learning_rate=0.9, n_jobs=1)
        return model.fit(X, y, eval_set=[HELD_OUT], verbose=False, **options)

    fit(safefit, 1, checkpoint=path)
    assert_same_trees(fit(safefit, 9, checkpoint=path), fit(xgboost, 9))


def scaled(factor):
    def objective(labels, margins):
        return factor * (margins - labels), np.ones_like(labels)

    return objective


def quantile(share):
    def error(labels, predictions):
        return np.quantile(abs(labels - predictions), share)

    return error


CHANGES = {
    "callbacks": lambda number: [LearningRateScheduler([number] * 99)],
    "objective": scaled,
    "eval_metric": quantile,
    "random_state": lambda number: np.random.RandomState(int(10 * number)),
}


@pytest.mark.parametrize(
    ("kind", "name"), [*(("XGBRegressor", name) for name in CHANGES), ("XGBRFRegressor", "objective")]
)
def test_finished_trees_are_refused_if_a_function_of_the_same_name_differs(kind, name, path):
    def fit(number):
        model = getattr(safefit, kind)(**SMALL | {name: CHANGES[name](number)})
        return model.fit(X, y, eval_set=[HELD_OUT], verbose=False, checkpoint=path)

    first, saved = fit(0.5), path.read_bytes()
    with pytest.raises(ValueError, match=f"finished, and were grown when {name} had other code"):
        fit(0.9)
    assert path.read_bytes() == saved
    assert_same_trees(again := fit(0.5), first)
    assert safefit.report(again).resumed_at


def test_a_fit_that_stopped_early_is_finished(path):
    def fit(*callbacks):
        model = safefit.XGBRegressor(callbacks=callbacks, early_stopping_rounds=2, n_jobs=1)
        return model.fit(X, y, eval_set=[HELD_OUT], verbose=False, checkpoint=path)

    assert fit().get_booster().num_boosted_rounds() < 100
    with pytest.raises(ValueError, match="finished"):
        fit(LearningRateScheduler([0.01] * 100))


def test_unfinished_trees_go_on_under_another_objective_but_early_stopping_under_no_other_metric(path):
    def fit(rounds, factor, share):
        model = safefit.XGBRegressor(
            n_estimators=rounds, objective=scaled(factor), eval_metric=quantile(share), early_stopping_rounds=9
        )
        return model.fit(X, y, eval_set=[HELD_OUT], verbose=False, checkpoint=path)

    first = fit(3, 1.0, 0.5)
    with pytest.raises(ValueError, match="cannot use its scores"):
        fit(5, 1.0, 0.9)
    with pytest.warns(UserWarning, match="goes on from the 3 rounds.*objective had other code"):
        model = fit(5, 0.5, 0.5)
    assert_same_trees(model, xgboost.XGBRegressor(n_estimators=2, objective=scaled(0.5)).fit(X, y, xgb_model=first))


def test_any_early_stopping_gets_its_own_result_from_a_finished_fit(path):
    def fit(library, stopping, booster="gbtree", **options):
        callbacks = [EarlyStopping(**stopping)] if stopping else []
        model = library.XGBRegressor(n_estimators=20, learning_rate=0.9, booster=booster, callbacks=callbacks, n_jobs=1)
        return model.fit(X, y, eval_set=[HELD_OUT], verbose=False, **options)

    for stopping in ({"rounds": 99}, {"rounds": 2}, None, {"rounds": 3, "save_best": True}, {"rounds": 99}):
        ours, theirs = fit(safefit, stopping, checkpoint=path), fit(xgboost, stopping)
        assert_same_trees(ours, theirs)
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
        assert ours.evals_result() == theirs.evals_result()
    path.unlink()
    fit(safefit, None, "dart", checkpoint=path)
    with pytest.raises(ValueError, match="dart cannot take rounds back"):
        fit(safefit, {"rounds": 2}, "dart", checkpoint=path)


def test_what_an_older_file_did_not_record_counts_as_unchanged(path, monkeypatch):
    model = safefit.XGBRegressor(objective=squared, callbacks=[Crash()], **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(
            BoosterCheckpoint, "_write", functools.partialmethod(_without_additions, BoosterCheckpoint._write)
        )
        model.fit(X, y, checkpoint=path)
    assert safefit.report(model.set_params(callbacks=None).fit(X, y, checkpoint=path)).resumed_at == 4


def _without_additions(self, write, saved, additions):
    write(self, saved, {})
