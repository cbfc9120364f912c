"""`make gpu-check`: safefit beside upstream on CUDA, and the `gpu` tests, as a table for a bug report.

It needs no network, skips what is not installed, prints each result as it comes, and ends within 8 minutes.
"""

import argparse
import collections
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from benchmarks.gpu_jobs import JOBS, RESULT

_TOTAL_SECONDS, _SECONDS_FOR_TESTS = 460, 90
_PACKAGES = ("torch", "triton", "gpytorch", "botorch", "pykeops", "xgboost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="'cpu' rehearses the command where there is no GPU")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the data")
    parser.add_argument("--only", default="", help="runs only the checks whose titles have this text")
    options, deadline = parser.parse_args(), time.monotonic() + _TOTAL_SECONDS
    if (hardware := _hardware(options.device)) is None:
        print("Skipped: there is no CUDA device that torch can use. See: python -m safefit doctor")
        return
    installed = {each.name.lower().removesuffix("-cpu"): each.version for each in metadata.distributions()}
    print(hardware, *(f"{name} {installed[name]}" for name in _PACKAGES if name in installed), sep=", ")
    print("\n| Check | By | Result |\n|---|---|---|", flush=True)
    has_failed = False
    for name, job in JOBS.items():
        rows = max(200, int(job.rows * options.scale))
        title = job.title.format(f"{rows:,}")
        for side in job.sides if options.only in title else ():
            seconds = min(job.seconds, deadline - _SECONDS_FOR_TESTS - time.monotonic())
            if missing := [package for package in job.needs.get(side, ()) if find_spec(package) is None]:
                result = f"skipped: {missing[0]} is not installed"
            else:
                result = _job(name, side, rows, options.device, seconds) if seconds > 10 else "skipped: out of time"
            has_failed |= side != "upstream" and result.startswith("failed")
            print(f"| {title} | {side} | {result} |", flush=True)
    if options.only in "pytest -m gpu":
        for result in _tests(deadline - time.monotonic()):
            has_failed |= result.startswith("failed")
            print(f"| `pytest -m gpu` | safefit | {result} |", flush=True)
    sys.exit(has_failed)


def _hardware(device: str) -> str | None:
    import torch

    if device == "cpu":
        return "CPU only"
    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def _lines_of(arguments: list[str], seconds: float) -> Iterator[str]:
    """Run Python in a fresh process, which also starts CUDA's peak afresh. What it printed survives a timeout."""
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        (timer := threading.Timer(seconds, process.kill)).start()
        try:
            yield from (line.strip() for line in process.stdout)
            process.wait()
        finally:
            has_timed_out = timer.finished.is_set() or not timer.is_alive()
            timer.cancel()
            process.kill()
    if has_timed_out:
        raise TimeoutError


def _job(name: str, side: str, rows: int, device: str, seconds: float) -> str:
    last = "no output"
    try:
        for line in _lines_of(["-m", "benchmarks.gpu_jobs", name, side, str(rows), device], seconds):
            if line.startswith(RESULT):
                return line.removeprefix(RESULT)
            last = line if re.match(r"[\w.]*(Error|Exception)\b", line) or "Error" not in last else last
    except TimeoutError:
        return f"failed to end in {seconds:.0f} s"
    return f"failed: {last[:160].replace('|', '/')}"


def _tests(seconds: float) -> Iterator[str]:
    """Yield each failure as it comes, and then the counts."""
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        yield f"skipped: {' and '.join(missing)} not installed"
        return
    counts: collections.Counter[str] = collections.Counter()
    options, ending = ["-m", "gpu", "-v", "-rE", "--tb=no", "-o", "addopts=", "--continue-on-collection-errors"], ""
    try:
        for line in _lines_of(["-m", "pytest", *options], seconds):
            if found := re.match(r"(\S+::.*) (PASSED|FAILED|SKIPPED|ERROR)\b", line):
                counts[outcome := found[2].lower()] += 1
                if outcome in ("failed", "error"):
                    yield f"failed: `{found[1]}`"
            elif found := re.match(r"ERROR (\S+\.py)( |$)", line):
                yield f"failed: {found[1]} did not load"
    except TimeoutError:
        ending = f", and the rest were cut off after {seconds:.0f} s"
    yield ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + ending if counts else "failed to start"


if __name__ == "__main__":
    main()
