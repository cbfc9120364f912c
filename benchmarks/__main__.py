"""Prints the table of docs/benchmarks.md: `python -m benchmarks [name ...]`."""

import argparse
import importlib

NAMES = (
    "leaks",
    "small_fits",
    "everyday",
    "exact",
    "large_fits",
    "structures",
    "matrix_free",
    "launches",
    "exact_budgets",
    "variational",
    "closed_form",
    "raw_data",
    "prediction",
    "sampling",
    "acquisition",
    "loops",
    "campaigns",
    "boosting",
    "boosting_budgets",
    "files",
    "native",
    "budgets",
    "faults",
    "clusters",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}, or name.part; all by default")
    names = parser.parse_args().names or NAMES
    print("| Job | Upstream | safefit |\n|---|---|---|")
    for name in names:
        module, _, part = name.partition(".")
        if module not in NAMES:
            parser.error(f"there is no benchmark {module!r}")
        for row in getattr(importlib.import_module(f"benchmarks.{module}"), part or "rows")():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
