"""The exact GPs behind a call's acquisition functions, and the factors that they predict from during it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gpytorch.models import ExactGP
from torch.nn import Module, ModuleList

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.posterior.cache import Keepsake
from safefit._gp.posterior.lending import exact_members, lent_factors
from safefit._gp.upstream.acquisition import drop_own_caches, is_conditioned, is_module
from safefit._gp.upstream.caches import cache_of, collect_young

# GPyTorch's prediction holds about this many matrices of the training rows at its peak.
_UPSTREAM_COPIES = 7
_SMALL, _SMALL_SHARE = 32 * MIB, 0.25
_FACTOR_SHARE = 0.9


class Models:
    """Lends the lean factors to the GPs that gain by them.

    Attributes:
        members: The exact GPs.
        held_bytes: What the factors take of the budget.
        refusal: Why there are no factors, if they did not fit.
    """

    def __init__(self, functions: list[Any]) -> None:
        self._functions = functions
        self.members: list[Module] = list(exact_members(ModuleList(filter(is_module, functions))))
        self.held_bytes = 0
        self.refusal: MemoryBudgetError | None = None
        self._keeping: list[Module] = []

    @contextlib.contextmanager
    def served(self, run: Run, reserved: int) -> Iterator[None]:
        """Make the factors, if need be beside `reserved` bytes, and let the models predict from them inside."""
        assert run.budget is not None
        members = [member for member in self.members if not is_conditioned(member)]
        self._keeping = [member for member in members if Keepsake in map(type, cache_of(member).values())]
        are_large = sum(map(_upstream_bytes, members)) > min(_SMALL, _SMALL_SHARE * run.budget)
        members = [member for member in members if are_large or member in self._keeping]
        with contextlib.ExitStack() as stack:
            try:
                if members:
                    loan = stack.enter_context(lent_factors(ModuleList(members), run, int(_FACTOR_SHARE * run.budget)))
                    self.held_bytes = loan.held_bytes
            except MemoryBudgetError as error:
                self.refusal = MemoryBudgetError(error.needed + reserved, error.allowed, error.remedy)
            yield
        for member in members:  # As any call of `posterior` leaves them.
            if member.training:
                member.eval()

    def tidy(self) -> None:
        """Drop the caches, but for the factors of a model that came with some."""
        kept = [dict(cache_of(member)) for member in self._keeping]
        drop_own_caches(self._functions)
        for member, cache in zip(self._keeping, kept, strict=True):
            cache_of(member).update(cache)
        collect_young(self.members)  # The fantasies of the last calls, in milliseconds.


def _upstream_bytes(model: ExactGP) -> int:
    targets = model.train_targets
    return _UPSTREAM_COPIES * targets.numel() * model.train_inputs[0].size(-2) * targets.element_size()
