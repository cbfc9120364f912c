"""A slice of the jobs of `make bench ONLY=budgets.generated`, without their timing."""

import sys

import pytest

from tests.support.tools import python
from tests.support.versions import has

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc, and forks.")


@pytest.mark.parametrize(("family", "indices"), [("gp", range(13)), ("boosting", range(14, 25))])
def test_the_promises_hold(family, indices):
    code = f"""
        from benchmarks.budgets.checks import Options, run_family

        verdicts = run_family({family!r}, 11, {indices!r}, Options(clock="none", timeout=120))
        assert not any(verdict.failures for verdict in verdicts)
        print(sum(verdict.has_reference for verdict in verdicts), sum(verdict.was_refused for verdict in verdicts))
    """
    compared, refused = map(int, python(code).split())
    assert compared > len(indices) / 2 > refused
    if family == "boosting" or has(gpytorch="1.15"):  # On the oldest releases, none of these GP jobs is refused.
        assert refused > 0


def test_each_broken_promise_is_caught():
    code = """
        import sys, types
        import numpy as np
        from benchmarks.budgets.checks import Options, run_family
        from benchmarks.budgets.job import Job
        from safefit import MemoryBudgetError

        class Greedy(Job):
            prepare = upstream = lambda self, _: 0
            safefit = lambda self, _: np.ones(2**24).sum()
            mismatch = lambda self, ours, theirs, _: "differs" * bool(ours != theirs)

        class Timid(Greedy):
            def safefit(self, _):
                raise MemoryBudgetError(2 * self.limit, self.limit, "Raise memory_limit.")

        jobs = [Timid(limit=2**25), Greedy(limit=2**25)]
        sys.modules["benchmarks.budgets.broken"] = types.SimpleNamespace(warm=int, draw=lambda _: jobs.pop())
        for verdict in run_family("broken", 0, range(2), Options(clock="none")):
            print(*verdict.failures)
    """
    assert python(code).splitlines() == ["peak answer", "refusal remedy"]
