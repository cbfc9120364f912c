"""What `fit_gpytorch_mll` and `train_steps` share: the checks before a GP fit, its objective, and its release."""

import socket
from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.models import ExactGP

from safefit._gp.batches import Batches, nan_policy_is_set, require_finite
from safefit._gp.exact.objective import ExactObjective
from safefit._gp.identity import identity_of, statistics_of
from safefit._gp.keeper import Keeper
from safefit._gp.models import (
    device_of,
    dtype_of,
    is_variational,
    parts_of,
    require_mll,
    training_tensors,
    whole_of,
)
from safefit._gp.objectives import MeanOfParts, Objective, UpstreamObjective
from safefit._gp.own_routines import has_custom_loss, own_fit
from safefit._gp.shapes import squeeze_stored_targets
from safefit._gp.team import ALONE, Team
from safefit._gp.turns import own_turn
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.wrappers import is_botorch_wrapper, keep_wrapper, wrapper_for_fit, wraps
from safefit._memory.errors import warn
from safefit._memory.graph import rewrite
from safefit._memory.identity import difference
from safefit._memory.plan import Plan
from safefit._memory.run import Run
from safefit._memory.sizes import Limit, MemoryLimit, parse_limit
from safefit._tensors.accelerator import pool_of
from safefit._tensors.moving import Release, cast
from safefit._tensors.state import restore, snapshot


class Job:
    """One call's work on one MLL. Enter `run` around it."""

    keeper: Keeper

    def __init__(
        self,
        mll: Any,
        data_loader: Iterable[Any] | None,
        memory_limit: MemoryLimit,
        progress: bool | str = False,
        team: Team = ALONE,
        model: torch.nn.Module | None = None,
    ) -> None:
        require_mll(mll)
        self.mll, self.team, self.is_shared = mll, team, team.size > 1
        self.loader = _usable_loader(mll, data_loader)
        self.device = device_of(mll)
        self.wrappers = _wrappers_of(mll, model)
        self._was_given_model = model is not None
        # These are called on the batches, and trained. BoTorch's only lend their transforms.
        self.networks = [each for each in self.wrappers.values() if each is not None and not is_botorch_wrapper(each)]
        self.changes: frozenset[str] = frozenset()  # How the fit in hand differs from the saved one.
        self._objectives: dict[int, Objective] = {}
        models, limit = [mll, mll.model, *getattr(mll.model, "models", ()), *self.networks], parse_limit(memory_limit)
        self.run = Run(pool_of(self.device), limit, models=models, tidy=self._tidy, progress=team.leads and progress)
        if self.is_shared:
            self._agree_with_the_other_ranks(limit)

    @property
    def modules(self) -> torch.nn.Module:
        return whole_of(self.mll, *self.owners)

    @property
    def owners(self) -> list[torch.nn.Module]:
        """The wrappers that the fit goes through. Data that a model holds has been through BoTorch's already."""
        return self.networks if self.loader is None else [each for each in self.wrappers.values() if each is not None]

    @property
    def accelerated(self) -> bool:
        return self.device.type != "cpu"

    def prepare(self) -> None:
        """Put the model in training mode, drop its caches, and cut off any graph that its data came with."""
        for part, wrapper in self.wrappers.items():
            if wrapper is not None or self.loader is not None or self._was_given_model:
                keep_wrapper(part, wrapper)
        for model in _exact_models_of(self.mll):
            squeeze_stored_targets(model)
        self.mll.train()
        self.ensure_training()
        rewrite(self.mll, [Release()])

    def ensure_training(self) -> None:
        """Undo an `eval()`. A layer that the user has left in evaluation mode by itself stays so."""
        for module in (self.mll, *self.networks):
            if not all(each.training for each in (module, self.mll.model, self.mll.likelihood)):
                module.train()

    def share_state(self, source: int = 0) -> None:
        """Give every rank the parameters and buffers of one."""
        if self.team.size > 1:
            restore(self.modules, self.team.broadcast(snapshot(self.modules, copy=False), source))

    def name_of(self, part: Any) -> str:
        return next(name or "mll" for name, module in self.mll.named_modules() if module is part)

    def batches(self) -> dict[str, Batches]:
        """What reads the loader, for each part of the MLL."""
        objectives = [] if self.loader is None else map(self.objective, parts_of(self.mll))
        return {self.name_of(each.mll): found for each in objectives if (found := getattr(each, "batches", None))}

    @own_turn()
    def plan(self) -> Plan:
        """Check the data and choose the engines, before anything is allocated or changed."""
        if self.loader is None:
            for part in parts_of(self.mll):
                _check_stored_data(part)
        targets = {model: model.train_targets for model in _exact_models_of(self.mll)}
        try:
            for model in targets:
                squeeze_stored_targets(model)
            return self.objective(self.mll).plan()
        finally:
            for model, given in targets.items():
                model.train_targets = given

    def objective(self, mll: Any) -> Objective:
        """The objective of `mll`, which is the job's own or one of its parts."""
        if id(mll) not in self._objectives:
            self._objectives[id(mll)] = self._new_objective(mll)
        return self._objectives[id(mll)]

    def _new_objective(self, mll: Any) -> Objective:
        if has_custom_loss(mll):
            return UpstreamObjective(mll, self.run, self.team)
        if hasattr(mll, "mlls"):
            return MeanOfParts(mll, self.run, self.team, [self.objective(part) for part in mll.mlls])
        if is_variational(mll):
            return VariationalObjective(mll, self.run, self.team, self.loader, self.wrappers[mll])
        return (ExactObjective if training_tensors(mll.model) else UpstreamObjective)(mll, self.run, self.team)

    def can_widen(self, mll: Any) -> bool:
        return dtype_of(mll) == torch.float32 and self.device.type != "mps"

    def widen(self, mll: Any, *companions: object) -> None:
        """Convert a float32 model to float64. It stays so, because its predictions would fail as its fit did."""
        self.run.fall_back(
            "The fit broke down numerically in float32, so the model was converted to float64 and fitted there. "
            "Predict with float64 inputs, and build the model in float64 to avoid this."
        )
        self.convert(mll, torch.float32, torch.float64, *companions)

    @own_turn()
    def convert(self, mll: Any, source: torch.dtype, target: torch.dtype, *companions: object) -> None:
        cast([mll, *(self.wrappers[part] for part in parts_of(mll)), *companions], source, target)
        for part in parts_of(mll):
            self.objective(part).follow_model()

    def _agree_with_the_other_ranks(self, limit: Limit) -> None:
        """Equal budgets lead to the same engine, and to the same tiles."""
        identity = identity_of(self.mll, self.owners, None)
        if self.loader is None:
            identity["held"] = statistics_of(self.wrappers.values())
        hosts, identities = zip(*self.team.gather((socket.gethostname(), identity)), strict=True)
        is_sharded = all(map(is_variational, parts_of(self.mll)))
        for rank, theirs in enumerate(identities):
            if found := difference(identities[0]["model"], theirs["model"]):
                raise ValueError(f"Ranks 0 and {rank} have different models ({found}). Build the same on every rank.")
            if found := difference(identities[0].get("held", {}), theirs.get("held", {})):
                raise ValueError(
                    f"Ranks 0 and {rank} have each transformed the data that they hold in their own way ({found}). "
                    "Pass each rank's raw rows as data_loader=, and all will use rank 0's transforms."
                )
            if not is_sharded and (found := difference(identities[0]["data"], theirs["data"])):
                raise ValueError(f"Ranks 0 and {rank} differ ({found}). An exact GP needs all its data on every rank.")
        sharers = 1 if self.accelerated else hosts.count(socket.gethostname())
        self.run.budget = min(self.team.gather(limit.resolve(self.run.pool.free() // sharers)))

    def _tidy(self) -> None:
        self.keeper.close()
        while self._objectives:
            self._objectives.popitem()[1].close()
        rewrite(self.mll, [Release()])


def team_for(mll: Any, process_group: Any) -> Team:
    """Made before anything is checked, so that the other ranks can be told of an error in the checks."""
    return Team(process_group, device_of(mll) if isinstance(mll, torch.nn.Module) else None)


def _wrappers_of(mll: Any, model: torch.nn.Module | None) -> dict[Any, torch.nn.Module | None]:
    """Find the wrapper of each part of the MLL."""
    if model is not None and not wraps(model, mll.model):
        raise (ValueError if isinstance(model, torch.nn.Module) else TypeError)(
            f"model= must be a torch Module that has mll.model among its submodules, and this {type(model).__name__} "
            "is not. Build the MLL on the GP inside it, as in VariationalELBO(likelihood, model.gp_layer, num_data)."
        )
    if not hasattr(mll, "mlls"):
        return {mll: wrapper_for_fit(mll, model)}
    if model is not None and model is not mll.model:
        raise ValueError("model= is for the wrapper of one GP. For a list, put the network in each member's __call__.")
    return {part: wrapper_for_fit(part, member) for part, member in zip(mll.mlls, _members_of(mll, model), strict=True)}


def _members_of(mll: Any, model: torch.nn.Module | None) -> list[torch.nn.Module | None]:
    """A list's own members are the wrappers, where its MLLs were built on the GPs inside them."""
    members = zip(mll.mlls, mll.model.models, strict=True)
    return [member if member is not part.model or model is not None else None for part, member in members]


def _usable_loader(mll: Any, loader: Iterable[Any] | None) -> Iterable[Any] | None:
    if loader is None or own_fit(mll):
        return None
    if has_custom_loss(mll):
        warn("data_loader is not used: this model computes its own loss, in compute_custom_loss.")
        return None
    if not all(map(is_variational, parts_of(mll))):
        warn(
            "data_loader is not used: an exact GP is fitted on the data that it holds. To train on minibatches, use a "
            "variational GP with VariationalELBO."
        )
        return None
    return loader


def _check_stored_data(mll: Any) -> None:
    model = mll.model
    if has_custom_loss(mll) or own_fit(mll):
        return
    tensors = training_tensors(model)
    if len(tensors) < 2:
        remedy = "Pass data_loader=..." if is_variational(mll) else "Call its set_train_data first."
        raise ValueError(f"This {type(model).__name__} holds no training inputs and targets. {remedy}")
    for inputs in tensors[:-1]:
        require_finite(inputs.detach(), "The model's train_inputs")
    require_finite(tensors[-1].detach(), "The model's train_targets", may_be_missing=nan_policy_is_set())


def _exact_models_of(mll: Any) -> list[ExactGP]:
    models = [part.model for part in parts_of(mll) if not (has_custom_loss(part) or own_fit(part))]
    return [model for model in models if isinstance(model, ExactGP) and len(training_tensors(model)) > 1]
