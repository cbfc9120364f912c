import gc
import os
import pathlib
import re
import subprocess
import sys
import textwrap

import torch

ROOT = pathlib.Path(__file__).parents[2]


def python(code, cwd=ROOT, **environment):
    """Run `code` in a fresh interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return "\n".join(line for line in done.stdout.splitlines() if "[KeOps]" not in line).strip()


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def allocated(device, collect=False):
    if collect:
        gc.collect()
    return getattr(torch, device.type).memory_allocated(device)


def live_graphs():
    """How many tensors in the process carry an autograd graph."""
    return sum(issubclass(type(item), torch.Tensor) and item.grad_fn is not None for item in gc.get_objects())


def assert_same_parameters(actual, expected, tolerance=1e-8):
    for (name, ours), theirs in zip(actual.named_parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach().cpu(), rtol=tolerance, atol=tolerance, msg=name)
