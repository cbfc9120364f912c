"""Lending the kept factors to the exact GPs in a model, so that its own `posterior` runs on them."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from gpytorch.models import ExactGP
from torch.nn import Module

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST, HOST_MARGIN
from safefit._core.run import Run
from safefit._gp.posterior.cache import Keepsake
from safefit._gp.posterior.factors import Factors, Moments
from safefit._gp.posterior.refactoring import RefactoringPlanner
from safefit._gp.posterior.select import factors_for
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.upstream.caches import drop_caches, is_variational_fantasy
from safefit._gp.upstream.models import mll_for, training_tensors
from safefit._gp.upstream.view import ModelView

_ROOM_FOR_POINTS = 1.5  # A limit that only just held the factors would be refused again.


class Loan:
    """The factors of each exact GP in a model.

    Attributes:
        held_bytes: What they take of this call's budget. Those that an earlier call made take nothing.
        notes: The borrower's own, which last for as long as the model stays the same.
    """

    def __init__(self, factors: list[Factors], run: Run) -> None:
        self.factors, self._run = factors, run
        self.notes: dict[Hashable, Any] = {}
        self.held_bytes = sum(each.held_bytes for each in factors)
        self.held_bytes += max((each.repeated_bytes for each in factors), default=0)

    def compute(self, moments: Moments) -> None:
        """Choose how much of the posterior the model's next calls compute."""
        for each in self.factors:
            each.moments = moments

    @contextlib.contextmanager
    def lent_to(self, model: Module) -> Iterator[None]:
        """Lend them to a scratch copy of the model as well, or to the model again after its caches were dropped."""
        with contextlib.ExitStack() as stack:
            for member, factors in zip(exact_members(model), self.factors, strict=True):
                stack.enter_context(factors.lent_to(member, self._run))
            yield


@contextlib.contextmanager
def lent_factors(model: Module, run: Run, budget: int | None = None) -> Iterator[Loan]:
    """Make every exact GP in `model` predict from lean factors, which stay on it for the next call.

    Inside, the model's own calls give joint covariances, and first derivatives with respect to the test points. They
    still apply its transforms and its noise. Its GPs are in evaluation mode.

    Args:
        model: A GP, or any module that holds some, such as a list of models or an acquisition function.
        run: The call, already entered.
        budget: What making the factors may take, if less than the call's budget.

    Raises:
        MemoryBudgetError: If the factors do not fit.
    """
    assert run.budget is not None
    members = exact_members(model)
    with evaluating(*members):
        keepsakes = {module: Keepsake.taken_from(module, run) for module in dict.fromkeys([*members, model])}
        if stale := [module for module, keepsake in keepsakes.items() if keepsake is None]:
            drop_caches(stale)  # GPyTorch's own may be from before a change.
        kept = {module: keepsake or Keepsake() for module, keepsake in keepsakes.items()}
        try:
            loan = _prepared(members, [kept[member] for member in members], run, budget or run.budget)
            loan.notes = kept[model].notes
            with loan.lent_to(model), _refusing_for_no_less(loan):
                yield loan
        finally:
            for module, keepsake in kept.items():
                if run.pool.is_healthy():
                    keepsake.keep_on(module, run)


def exact_members(model: Module) -> list[ExactGP]:
    """List the outermost exact GPs that hold data, each once."""
    if isinstance(model, ExactGP):
        return [model] if training_tensors(model) and not is_variational_fantasy(model) else []
    return list(dict.fromkeys(member for child in model.children() for member in exact_members(child)))


@contextlib.contextmanager
def evaluating(*modules: Module | None) -> Iterator[None]:
    """Put modules into evaluation mode, and each of their parts back afterwards."""
    training = [module for module in modules if module is not None and module.training]
    already = [part for module in training for part in module.modules() if not part.training]
    for module in training:
        module.eval()
    try:
        yield
    finally:
        for module in training:
            module.train()
        for part in already:
            if part.training:
                part.train(False)


@contextlib.contextmanager
def _refusing_for_no_less(loan: Loan) -> Iterator[None]:
    """A probe that is stopped early in GPyTorch's own algebra has not seen how much of that was to come."""
    try:
        yield
    except MemoryBudgetError as refusal:
        least = 2 * sum(each.planner.solver.bytes for each in loan.factors if each.planner.solver.tiling is None)
        if refusal.allowed < refusal.needed < least:
            raise MemoryBudgetError(least, refusal.allowed, refusal.remedy) from None
        raise


def _prepared(members: list[ExactGP], keepsakes: list[Keepsake], run: Run, budget: int) -> Loan:
    """Plan all the factors before any is made."""
    unsettled = {
        member: kept
        for member, kept in zip(members, keepsakes, strict=True)
        if not (kept.factors and kept.factors.is_final)
    }
    for kept, planned in zip(unsettled.values(), _planned(list(unsettled), budget, run), strict=True):
        if not _is_as_good(kept.factors, planned):
            kept.factors = planned
    loan = Loan([keepsake.factors for keepsake in keepsakes if keepsake.factors], run)
    loan.compute(Moments.JOINT)
    for factors in loan.factors:
        factors.warn(run)
        if not factors.is_ready:
            with torch.no_grad():
                factors.prepare(run)
    return loan


def _planned(members: list[ExactGP], budget: int, run: Run) -> list[Factors]:
    """Keep all the factors at once if they fit. They take turns if not, or if only so can they be exact."""
    try:
        together = _together(members, budget, run)
    except MemoryBudgetError:
        if in_turns := _in_turns(members, budget):
            return in_turns
        raise
    is_several = len(members) > 1 or any(each.planner.solver.model.matrices > 1 for each in together)
    if is_several and any(each.planner.fallbacks() for each in together):
        in_turns = _in_turns(members, budget)
        if in_turns and all(each.planner.solver.is_exact for each in in_turns):
            return in_turns
    return together


def _together(members: list[ExactGP], budget: int, run: Run) -> list[Factors]:
    """Share the budget by the members' numbers of rows. Each plan has the host's margin, which is needed only once."""
    assert run.budget is not None
    rows, margin = sum(member.train_targets.numel() for member in members), HOST_MARGIN * (run.pool is HOST)
    planned, needed, remedy = [], 0.0, ""
    for member in members:
        share = member.train_targets.numel() / rows
        try:
            planned.append(factors_for(member, int(min(budget, margin + share * (budget - margin)))))
        except MemoryBudgetError as error:
            needed, remedy = max(needed, margin + (error.needed - margin) / share), error.remedy
    if len(planned) < len(members):
        raise MemoryBudgetError(int(_ROOM_FOR_POINTS * needed * run.budget / budget), run.budget, remedy)
    return planned


def _in_turns(members: list[ExactGP], budget: int) -> list[Factors]:
    try:
        planners = [RefactoringPlanner(ModelView(mll_for(member)), budget, predicting=True) for member in members]
    except MemoryBudgetError:
        return []
    return [TiledFactors(member, planner) for member, planner in zip(members, planners, strict=True)]


def _is_as_good(kept: Factors | None, planned: Factors) -> bool:
    if kept is None or not kept.is_ready:
        return False
    old, new = kept.planner.solver, planned.planner.solver
    return type(old) is type(new) and old.is_exact == new.is_exact and old.bytes == new.bytes
