"""Runs some of the generated jobs: `python -m benchmarks.budgets gp --seed 3 --only 7 20-29`."""

import argparse

from benchmarks.budgets import JOBS
from benchmarks.budgets.checks import FAMILIES, Options, run_family, summary


def _indices(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets")
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=_indices, nargs="+", default=[range(JOBS)], help="numbers, or ranges as 20-29")
    parser.add_argument("--clock", choices=("wall", "cpu", "none"), default="wall", help="cpu suits a busy machine")
    parser.add_argument("--timeout", type=float, default=Options.timeout, help="seconds of CPU for each call")
    parser.add_argument("--tracebacks", action="store_true")
    parser.add_argument("--snug", action="store_true", help="set each limit to twice upstream's peak")
    given = parser.parse_args()
    indices = [index for span in given.only for index in span]
    verdicts = run_family(
        given.family, given.seed, indices, Options(given.clock, given.timeout, given.tracebacks, given.snug)
    )
    print(summary(verdicts))
    return any(verdict.failures for verdict in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
