"""The recipes of docs/integrations.md, each with a check of its result."""

from tests.support.tools import examples_in, python

AX, OPTUNA, SHAP = examples_in("docs/integrations.md")


def test_ax_fits_its_surrogate_with_safefit():
    check = """
surrogate = client._generation_strategy.adapter.generator.surrogate.model
best = client.get_best_parameterization(use_model_predictions=False)[1]
print(safefit.report(surrogate).limit_bytes, best["loss"][0])
"""
    limit, loss = python(AX + check).split()[-2:]
    assert int(limit) == 2**30
    assert float(loss) < 0.05


def test_an_optuna_study_prunes_what_does_not_fit():
    check = """
import numpy as np
X = np.tile(X, 100)
study.optimize(objective, n_trials=1)
print(study.best_value, *(trial.state.name for trial in study.trials))
"""
    best, *states = python(OPTUNA + check).splitlines()[-1].split()
    assert float(best) > 0.9
    assert states == ["COMPLETE"] * 12 + ["PRUNED"]


def test_an_optuna_study_prunes_trees_that_outgrow_the_budget():
    check = """
import numpy as np
X, y = np.random.default_rng(0).integers(16, size=(60_000, 5)), np.random.default_rng(1).integers(2, size=60_000)
try:
    objective(optuna.trial.FixedTrial({"n_estimators": 300, "max_depth": 11, "learning_rate": 0.03}))
except optuna.TrialPruned as reason:
    print(reason)
"""
    assert python(OPTUNA + check).splitlines()[-1].startswith("Training stopped after")


def test_shap_values_are_those_of_upstreams_model():
    check = """
import numpy as np, xgboost
expected = shap.TreeExplainer(xgboost.XGBRegressor(n_estimators=50, max_depth=4).fit(X, y))(X)
total = explanation.values.sum(1) + explanation.base_values
print(np.array_equal(explanation.values, expected.values), np.allclose(total, model.predict(X), atol=1e-2))
"""
    assert python(SHAP + check).splitlines()[-1] == "True True"
