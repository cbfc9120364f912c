import dataclasses
import json
import math
import warnings

import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._core.memory.trace import Trace, unpacked
from tests.support import zoo

HOSTILE = "<script>alert(1)</script> $\\frac$"


@pytest.fixture(scope="module")
def losses_and_report():
    _, mll = zoo.build("plain")
    return [step.loss for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 20)], safefit.report(mll)


def test_the_dict_is_json_with_the_history(losses_and_report):
    losses, report = losses_and_report
    exported = report.to_dict()
    assert json.loads(json.dumps(exported)) == exported
    assert [loss for _, loss in exported["loss_history"]] == pytest.approx(losses)
    assert exported["released_bytes"] == report.released_bytes


def test_names_stay_text_in_a_table_and_in_a_plot(losses_and_report):
    report = dataclasses.replace(losses_and_report[1], strategy=HOSTILE, fallbacks=(HOSTILE,), fallback_seconds=(0.01,))
    assert "<script>" not in report._repr_html_()
    assert report._repr_html_().count("&lt;script&gt;") == 2
    figure = report.plot()
    with warnings.catch_warnings(action="error"):
        figure.canvas.draw()
    assert list(figure.axes[0].lines[0].get_ydata()) == pytest.approx(losses_and_report[0])
    assert [list(panel.lines[-1].get_xdata()) for panel in figure.axes] == [[0.01, 0.01]] * 2
    plt.close(figure)


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_a_trace_is_bounded_and_keeps_its_peak(count, spike):
    trace = Trace(max)
    for index in range(count):
        trace.add(index, 9 if index == spike else 1)
    trace.add(count, -math.inf if count else 1)
    points = unpacked(trace.packed())
    assert min(count, 128) <= len(points) <= 256
    assert max(value for _, value in points) == (9 if spike < count else 1)
