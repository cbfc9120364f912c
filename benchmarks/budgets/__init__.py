"""Whether budgets hold both ways, on jobs drawn from a seed. Set SEED to draw others."""

import os

from benchmarks.budgets.checks import FAMILIES, Options, run_family, summary
from benchmarks.harness import Rows, fresh

JOBS = 150


def generated() -> Rows:
    seed = int(os.environ.get("SEED", "2027"))
    for family, name in FAMILIES.items():
        verdicts = fresh(run_family, family, seed, range(JOBS), Options())
        answered = sum(verdict.has_reference for verdict in verdicts)
        yield f"{JOBS} generated {name} jobs, seed {seed}", f"no budget; answers {answered}", summary(verdicts)


rows = generated
