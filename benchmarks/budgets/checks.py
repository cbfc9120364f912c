"""Drawing jobs from a seed, and judging each by the four promises of a budget."""

import gc
import importlib
import random
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from benchmarks.budgets.forks import Outcome, in_a_fork
from benchmarks.budgets.job import LOWEST_LIMIT, Job
from benchmarks.harness import MIB
from safefit import MemoryBudgetError

FAMILIES = {"gp": "GP", "boosting": "boosting"}
CHECKS = ("peak", "refusal", "time", "answer", "remedy")
_SLOWEST, _GRACE_SECONDS = 1.5, 0.2
# Near the lowest limit that it accepts, a call may be slow. It gets this many timeouts, unless upstream ran out.
_PATIENCE = 8


@dataclass(frozen=True)
class Options:
    """`clock` is "wall", "cpu" for a machine that is busy, or "none" to leave the timing unchecked.

    With `snug`, each limit is replaced by the lowest at which safefit may neither refuse nor be slow.
    """

    clock: str = "wall"
    timeout: float = 20.0
    tracebacks: bool = False
    snug: bool = False


@dataclass
class Verdict:
    """`failures` has a sentence for each check that failed. Without a reference, only peak and remedy are checked."""

    index: int
    was_refused: bool
    has_reference: bool
    failures: dict[str, str] = field(default_factory=dict)


def run_family(family: str, seed: int, indices: Iterable[int], options: Options) -> list[Verdict]:
    """Warm this process, and judge the jobs. Each is logged to stderr, with the command that repeats a failure."""
    module = importlib.import_module(f"benchmarks.budgets.{family}")
    with warnings.catch_warnings(action="ignore"):
        module.warm()
    gc.collect()
    verdicts = []
    for index in indices:
        job = module.draw(random.Random(f"{family} {seed} {index}"))
        theirs = in_a_fork(job, False, options.clock == "cpu", options.timeout)
        if options.snug and not theirs.error:
            job = replace(job, limit=max(LOWEST_LIMIT, 2 * theirs.peak + 1))
        ours = in_a_fork(job, True, options.clock == "cpu", _timeout(theirs, options))
        verdict = Verdict(index, ours.refusal is not None, not theirs.error, _failures(job, ours, theirs, options))
        lines = [f"{index}: {job} in {job.limit / MIB:.0f} MiB: upstream {theirs}; safefit {ours}"]
        lines += [each.error for each in (theirs, ours) if options.tracebacks and each.error]
        command = f"python -m benchmarks.budgets {family} --seed {seed} --only {index}" + " --snug" * options.snug
        lines += [f"  FAILED {check}: {sentence} ({command})" for check, sentence in verdict.failures.items()]
        print(*lines, sep="\n", file=sys.stderr, flush=True)
        verdicts.append(verdict)
    return verdicts


def summary(verdicts: list[Verdict]) -> str:
    counts = {check: sum(check in verdict.failures for verdict in verdicts) for check in CHECKS}
    failed = ", ".join(f"{check} {count}" for check, count in counts.items() if count)
    passed, refused = sum(not each.failures for each in verdicts), sum(each.was_refused for each in verdicts)
    return f"{passed} of {len(verdicts)} pass, {refused} of all by refusing" + f"; failed: {failed}" * bool(failed)


def _timeout(theirs: Outcome, options: Options) -> float:
    return options.timeout * (1 if theirs.was_stopped else _PATIENCE)


def _failures(job: Job, ours: Outcome, theirs: Outcome, options: Options) -> dict[str, str]:
    found = {}
    is_roomy = not theirs.error and theirs.peak < job.limit / 2
    if ours.peak > job.limit:
        found["peak"] = f"{ours.peak / MIB:.1f} of {job.limit / MIB:.0f} MiB"
    if ours.refusal is not None:
        if is_roomy:
            found["refusal"] = f"upstream takes {theirs.peak / MIB:.1f} MiB. {ours.refusal}"
        if sentence := _failed_remedy(job, ours.refusal, theirs, options):
            found["remedy"] = f"{sentence}, after: {ours.refusal}"
    elif ours.error:
        if not theirs.error:
            found["time" if ours.was_stopped else "answer"] = str(ours)
    elif not theirs.error:
        if sentence := job.mismatch(ours.answer, theirs.answer, ours.is_approximate):
            found["answer"] = sentence
        if is_roomy and options.clock != "none" and ours.seconds > _SLOWEST * theirs.seconds + _GRACE_SECONDS:
            found["time"] = f"{ours.seconds:.2f} s for upstream's {theirs.seconds:.2f}"
    return found


def _failed_remedy(job: Job, refusal: MemoryBudgetError, theirs: Outcome, options: Options) -> str:
    for remedied in job.remedied(refusal):
        outcome = in_a_fork(remedied, True, True, _timeout(theirs, options))
        if outcome.was_stopped and theirs.was_stopped and outcome.peak <= remedied.limit:
            continue  # The job is too large to be judged here.
        if outcome.refusal or outcome.error or outcome.peak > remedied.limit:
            return (
                f"in {remedied.limit / MIB:.0f} MiB{'' if str(remedied) == str(job) else f' as {remedied}'}: {outcome}"
            )
    return ""
