"""The ways of docs/integrations.md to keep a search from scoring trees that outgrew their budget."""

import re

from tests.support.tools import ROOT, python
from tests.support.versions import needs

PAGE = (ROOT / "docs/integrations.md").read_text()
SETUP = """
import warnings, joblib, numpy as np, safefit
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from tests.boosting.problems import table

X, y = table(4000, 3)
model = safefit.XGBRegressor(max_depth=9, learning_rate=0.01, max_bin=16, n_jobs=1, memory_limit="24MiB")
"""


@needs(**{"scikit-learn": "1.7"})
def test_the_filter_reaches_the_workers_of_a_grid_search():
    search = """
with warnings.catch_warnings(record=True) as caught:
    grid = GridSearchCV(model, {"n_estimators": [2, 320]}, cv=ShuffleSplit(1, random_state=0), n_jobs=2).fit(X, y)
print(any("FallbackWarning: Training stopped" in str(each.message) for each in caught))
print(*np.isnan(grid.cv_results_["mean_test_score"]), grid.best_params_["n_estimators"])
"""
    (line,) = re.findall(r"`(warnings\.filterwarnings.*?)`", PAGE)
    assert python(SETUP + line + search).split() == ["True", "False", "True", "2"]


def test_the_environment_reaches_any_worker():
    search = """
try:
    joblib.Parallel(2)([joblib.delayed(model.set_params(n_estimators=320).fit)(X, y)])
except safefit.FallbackWarning as error:
    print(error)
"""
    (setting,) = re.findall(r'PYTHONWARNINGS="(.*?)"', PAGE)
    assert python(SETUP + search, PYTHONWARNINGS=setting).startswith("Training stopped after")
