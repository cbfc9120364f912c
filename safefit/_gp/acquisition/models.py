"""The exact GPs behind a call's acquisition functions, and the factors that they predict from during it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpytorch.models import ExactGP
from torch.nn import Module, ModuleList

from safefit._core.backoff import as_budget_error
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.acquisition.inverse import LentInverse
from safefit._gp.acquisition.posterior import DirectPosterior
from safefit._gp.posterior.cache import Keepsake
from safefit._gp.posterior.lending import evaluating, exact_members, lent_factors
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.upstream.acquisition import drop_own_caches, is_conditioned, is_module
from safefit._gp.upstream.caches import cache_of, collect_young
from safefit._gp.upstream.single_task import is_single_task
from safefit._gp.upstream.standins import standing_in

# GPyTorch's prediction holds about this many matrices of the training rows at its peak.
_UPSTREAM_COPIES = 7
_SMALL, _SMALL_SHARE = 32 * MIB, 0.25
_FACTOR_SHARE = 0.9


class Models:
    """Lends the lean factors to the GPs that gain by them.

    Attributes:
        members: The exact GPs.
        held_bytes: What the factors take of the budget.
        posteriors: Those of the GPs that qualify for the direct way.
        refusal: Why there are no factors, if they did not fit.
    """

    def __init__(self, functions: list[Any]) -> None:
        self._functions = functions
        self.members: list[ExactGP] = list(exact_members(ModuleList(filter(is_module, functions))))
        self.held_bytes = 0
        self.refusal: MemoryBudgetError | None = None
        self.posteriors: dict[Module, DirectPosterior] = {}
        self._keeping: list[Module] = []

    @contextlib.contextmanager
    def served(self, run: Run, reserved: int) -> Iterator[None]:
        """Make the factors, if need be beside `reserved` bytes, and let the models predict from them inside."""
        assert run.budget is not None
        members = [member for member in self.members if not is_conditioned(member)]
        self._keeping = [member for member in members if Keepsake in map(type, cache_of(member).values())]
        are_large = sum(map(_upstream_bytes, members)) > min(_SMALL, _SMALL_SHARE * run.budget)
        direct = [member for member in members if is_single_task(member)]
        borrowers = [member for member in members if are_large or member in self._keeping]
        dense = [member for member in direct if member not in borrowers and DirectPosterior.needs_no_survey(member)]
        borrowers += [member for member in direct if member not in borrowers + dense]
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(*dense))
            try:
                if borrowers:
                    self._lend(borrowers, direct, run, stack)
            except MemoryBudgetError as error:
                self.refusal = MemoryBudgetError(error.needed + reserved, error.allowed, error.remedy)
            for member in dense:
                # If it cannot be factorised or its shapes disagree, its own code will say so, or have a way out.
                with contextlib.suppress(RuntimeError), as_budget_error(run.pool):
                    self.posteriors[member] = DirectPosterior(member.eval())
                self.held_bytes += _upstream_bytes(member) // _UPSTREAM_COPIES
            for member, posterior in self.posteriors.items():
                stack.enter_context(standing_in(member, "posterior", posterior))
            yield
        for member in borrowers + dense:  # As any call of `posterior` leaves them.
            if member.training:
                member.eval()

    def _lend(self, members: list[Module], direct: list[Module], run: Run, stack: contextlib.ExitStack) -> None:
        loan = stack.enter_context(lent_factors(ModuleList(members), run, int(_FACTOR_SHARE * (run.budget or 0))))
        self.held_bytes = loan.held_bytes
        for factors in loan.factors:
            if factors.model in direct and isinstance(factors, TiledFactors) and DirectPosterior.serves(factors):
                self.posteriors[factors.model] = DirectPosterior(factors.model.eval(), LentInverse(factors, run))

    def tidy(self) -> None:
        """Drop the caches, but for the factors of a model that came with some."""
        self.posteriors.clear()
        kept = [dict(cache_of(member)) for member in self._keeping]
        drop_own_caches(self._functions)
        for member, cache in zip(self._keeping, kept, strict=True):
            cache_of(member).update(cache)
        collect_young(self.members)  # The fantasies of the last calls, in milliseconds.


def _upstream_bytes(model: ExactGP) -> int:
    targets = model.train_targets
    return _UPSTREAM_COPIES * targets.numel() * model.train_inputs[0].size(-2) * targets.element_size()
