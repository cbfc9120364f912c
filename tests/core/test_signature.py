import functools
import itertools
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import torch

from safefit._core.checkpoint.signature import signature_of

VALUES = """
import collections, dataclasses, functools, logging, math, pathlib, re, sys
import numpy as np

@dataclasses.dataclass(slots=True)
class Rule:
    patience: int
    def check(self, loss):
        return loss in {"a", "b", "c"}

def scaled(factor):
    return lambda x: factor * x

values = [
    None, 1, 1.0, True, "1", b"1", [1], (1,), {1}, {"a", "b", "c"}, {"a": 1}, {"a": 2}, {"b": 1}, [[1], 2], [1, [2]],
    np.zeros(4), np.zeros((2, 2)), np.zeros(4, "f4"), np.eye(2), np.array(["a", None]), np.array(["b", None]),
    np.float32(1), np.float32(2), np.random.default_rng(0), np.random.default_rng(1), np.sin, np.cos, math.sin,
    functools.cache(scaled(1)), functools.cache(scaled(2)),
    scaled(1), scaled(2), scaled(np.ones(3)), lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x, y=1: x,
    lambda x, y=2: x, lambda x: np.sin(x), lambda x: np.cos(x), functools.partial(max, 1), functools.partial(max, 2),
    Rule, Rule(1), Rule(2), Rule(1).check, Rule(2).check, collections.deque([1]), collections.deque([2]),
    pathlib.Path("a"), re.compile("a"), re.compile("b"), logging.getLogger("a"), sys.stdout, range(3), range(4),
]
"""


def defined(source, name="f"):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace[name]


def test_values_are_told_apart_and_another_process_agrees():
    ours = [signature_of(value) for value in defined(VALUES, "values")]
    assert len(set(ours)) == len(ours)
    script = (
        f"\n\n{VALUES}\nfrom safefit._core.checkpoint.signature import signature_of\nprint(*map(signature_of, values))"
    )
    script += "\nassert 'torch' not in sys.modules"
    theirs = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    del ours[-3], theirs[-3]  # pytest has its own class of stdout.
    assert theirs == ours


def test_the_globals_helpers_and_methods_that_a_function_uses_count():
    source = "A = {}\nUNUSED = {}\nclass C:\n B = {}\n def m(self): return {}\ndef g(): return A, C\nf = lambda: g()"
    first, unused, *others = (
        signature_of(defined(source.format(*numbers))) for numbers in ("0000", "0100", "1000", "0010", "0001")
    )
    assert first == unused
    assert len({first, *others}) == 4


def test_data_counts_by_value_whatever_its_layout():
    table = np.arange(150_000.0).reshape(-1, 3)
    changed = table.copy()
    changed[49_000, 1] = 0
    for form in (np.asarray, torch.as_tensor, pd.DataFrame, np.ndarray.tolist, lambda x: torch.tensor(x).to_sparse()):
        assert signature_of(form(table)) == signature_of(form(table.copy())) != signature_of(form(changed))
    for form in (np.asarray, torch.as_tensor):
        assert signature_of(form(table)) == signature_of(form(np.asfortranarray(table)))
    tensors = [torch.tensor(1.0), torch.tensor(2.0), torch.ones(0), torch.ones(2).bfloat16(), torch.ones(2).bool()]
    tensors += [-torch.ones(2).bfloat16(), torch.zeros(2).bool()]
    assert len(set(map(signature_of, tensors))) == len(tensors)


def test_training_a_captured_module_changes_nothing():
    def loss_of(module):
        return torch.no_grad()(lambda x: module(x) + module.bias)

    first, second, wider = (signature_of(loss_of(torch.nn.Linear(2, width))) for width in (1, 1, 2))
    assert first == second != wider
    loss = torch.nn.HuberLoss(delta=1.0)
    assert signature_of(loss) == signature_of(loss.eval()) != signature_of(torch.nn.HuberLoss(delta=2.0))


def test_cycles_depth_and_what_has_no_state_come_to_an_end():
    def awkward(last):
        deep = functools.reduce(lambda inner, _: [inner], range(5000), last)
        ring = [deep, threading.Lock(), (x for x in itertools.count())]
        ring.append(ring)
        return ring

    assert signature_of(awkward(1)) == signature_of(awkward(1)) != signature_of(awkward(2))
    doubling = functools.reduce(lambda inner, _: (inner, inner), range(99), ())
    assert signature_of([doubling, 1]) != signature_of([doubling, 2])
