"""Programs that know nothing of safefit, run under `install`."""

import json

import pytest

from tests.support.tools import ROOT, python

MIB = 2**20
RUNNER = """
import json, runpy, warnings, safefit
with safefit.install("{limit}M"):
    program = runpy.run_path("tests/integrations/scripts/{script}.py")
    import botorch.acquisition.multi_objective.logei as logei
    logei._load_attempted = True  # As in conftest.py.
    warnings.simplefilter("error", safefit.FallbackWarning)
    found = {{}}
    for name in {functions}:
        with safefit.install("{limit}M") as installed:
            found[name] = program[name](), {{key: vars(each) for key, each in installed.calls.items()}}
print(json.dumps(found))
"""


def run(script, limit, *functions):
    assert "safefit" not in (ROOT / f"tests/integrations/scripts/{script}.py").read_text()
    return json.loads(python(RUNNER.format(script=script, limit=limit, functions=functions)).splitlines()[-1])


def served(calls, limit):
    """Count the calls of each name, none of which may have gone to upstream or past the limit."""
    assert {name: each["reasons"] for name, each in calls.items() if each["unserved"] or each["failed"]} == {}
    assert max(each["peaks"]["cpu"] for each in calls.values()) < limit * MIB
    return {name: each["served"] for name, each in calls.items()}


@pytest.fixture(scope="module")
def ax():
    return run("ax_campaigns", 256, "single", "multi", "mixed")


def test_ax_finds_a_minimum_and_cross_validates(ax):
    result, calls = ax["single"]
    assert served(calls, 256)["optimize_acqf"] == 6
    assert calls["fit_gpytorch_mll"]["served"] >= 6
    assert result["best"] < 0.01
    assert result["folds"] >= 13
    assert result["error"] < 0.1


def test_ax_finds_a_pareto_front(ax):
    result, calls = ax["multi"]
    assert served(calls, 256)["optimize_acqf"] == 3
    assert result["front"] >= 3
    assert result["best"] < 0.45  # The least sum is 0.36.


def test_ax_searches_a_mixed_space(ax):
    result, calls = ax["mixed"]
    assert sum(count for name, count in served(calls, 256).items() if "mixed" in name) == 5
    assert result["best"] < result["first"]


def test_baybe_picks_among_100_000_candidates():
    result, calls = run("baybe_campaign", 128, "discrete")["discrete"]
    assert served(calls, 128) == {"fit_gpytorch_mll": 1, "optimize_acqf_discrete": 1}
    assert result["candidates"] == 100_000
    assert result["best"] > result["first"]


def test_a_trust_region_loop_samples_exactly_where_upstream_needs_several_times_the_limit():
    result, calls = run("trust_region", 96, "search")["search"]
    assert served(calls, 96) == {"fit_gpytorch_mll": 5, "MaxPosteriorSampling.forward": 5}
    assert result["best"] > result["first"] / 3
