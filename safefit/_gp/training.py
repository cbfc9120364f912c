"""What `fit_gpytorch_mll` and `train_steps` share: the checks and the plan before a GP fit, and its release."""

import contextlib
import itertools
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch.distributed import ProcessGroup

from safefit._core.backoff import as_budget_error
from safefit._core.checkpoint.identity import difference
from safefit._core.errors import warn
from safefit._core.memory.sizes import Limit, MemoryLimit, parse_limit
from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.checkpoint.checkpointer import Checkpointer, Saving
from safefit._gp.checkpoint.identity import identity_of, statistics_of
from safefit._gp.exact.objective import ExactObjective
from safefit._gp.loaders.batches import Batches, nan_policy_is_set, require_finite
from safefit._gp.loaders.labels import require_labels
from safefit._gp.loaders.targets import squeeze_stored_targets
from safefit._gp.objective import ListObjective, Objective, UpstreamObjective
from safefit._gp.upstream.caches import DropCaches, cast, drop_caches
from safefit._gp.upstream.models import device_of, mll_for, stored_noise, training_tensors
from safefit._gp.upstream.parameters import own_parameters
from safefit._gp.upstream.threads import evaluation_lock
from safefit._gp.upstream.view import ModelView, view_of
from safefit._gp.upstream.wrappers import keep_wrapper
from safefit._gp.variational.objective import VariationalObjective
from safefit._torch.accelerator import physical_device, pool_of
from safefit._torch.distributed import SINGLE_RANK, Ranks

Loader = Iterable[object]


class Training:
    """One call's work on one MLL. Making it checks and plans, and changes nothing. Then enter `run`, and `start`.

    Args:
        has_closure: Whether the user computes the loss. There are then no `objectives`.
        in_lockstep: Whether the members of a list take their steps together.

    Raises:
        MemoryBudgetError: If there is no plan that fits.
    """

    def __init__(
        self,
        view: ModelView,
        ranks: Ranks,
        data_loader: Loader | None,
        memory_limit: MemoryLimit,
        saving: Saving,
        *,
        progress: bool | str = False,
        has_closure: bool = False,
        in_lockstep: bool = False,
    ) -> None:
        self.view, self.ranks, self.loader = view, ranks, _usable_loader(view, data_loader)
        limit, pool = parse_limit(memory_limit), pool_of(view.device)
        budget = limit if ranks.size == 1 else self._agree_with_the_other_ranks(limit)
        self._networks = [part.network for part in view.parts if part.network is not None]
        models = [view.mll, view.model, *getattr(view.model, "models", ()), *self._networks]
        self.run = Run(pool, budget, models=models, tidy=self._tidy, progress=ranks.is_main and progress, watched=False)
        self._is_prepared = False
        self.objectives: dict[ModelView, Objective] = {}
        saves = ranks.broadcast(saving.path is not None)
        with as_budget_error(pool):
            if not has_closure:
                # Members that step together get the same batches, also from an iterator that gives each only once.
                shared = in_lockstep and bool(view.members) and isinstance(self.loader, Iterator)
                loaders = itertools.tee(self.loader or (), len(view.parts)) if shared else itertools.repeat(self.loader)
                with evaluation_lock(), _checked_data(view, self.loader is not None):
                    self._add_objective(view, iter(loaders), saves)
            readers = {part.name: each.batches for part, each in self.objectives.items() if each.batches is not None}
            self.checkpointer = Checkpointer(view, self.run, ranks, self.loader, readers, saving, saves)

    def start(self, prepared: bool = True) -> None:
        """Go back to any checkpoint, and put the model in training mode. Unless told not to, `prepare` it too."""
        self.checkpointer.resume(lambda: self.upcast(self.view))
        for part in self.view.parts:
            if part.wrapper is not None or self.loader is not None:
                keep_wrapper(part.mll, part.wrapper)
        for model in _exact_models_of(self.view):
            squeeze_stored_targets(model)
        self.view.mll.train()
        self.ensure_training_mode()
        if prepared or self.checkpointer.is_on or self.view.device.type != "cpu":
            self.prepare()

    def prepare(self) -> None:
        """Watch the memory, and drop the model's caches and its data's graphs. A small fit on arrays needs neither."""
        if not self._is_prepared:
            self._is_prepared = True
            self.run.watch()
            drop_caches(self.view.mll, and_gradients=True)

    def ensure_training_mode(self) -> None:
        """Undo an `eval()`. A layer that the user has left in evaluation mode by itself stays so."""
        for module in (self.view.mll, *self._networks):
            if not (module.training and self.view.model.training and self.view.mll.likelihood.training):
                module.train()

    def share_state(self, source: int = 0) -> None:
        """Give every rank the parameters and buffers of one."""
        self.ranks.broadcast_state(self.view.modules(with_transforms=self.loader is not None), source)

    def upcast(self, view: ModelView, *companions: object) -> None:
        """Convert a float32 model to float64. It stays so, because its predictions would fail as its fit did."""
        self.run.fall_back(
            "The fit broke down numerically in float32, so the model was converted to float64 and fitted there. "
            "Predict with float64 inputs, and build the model in float64 to avoid this."
        )
        self.convert(view, torch.float32, torch.float64, *companions)

    @evaluation_lock()
    def convert(self, view: ModelView, source: torch.dtype, target: torch.dtype, *companions: object) -> None:
        """Change the dtype of the model or of one member, and of what goes with it, such as an optimiser's state."""
        cast([view.modules(with_transforms=True), *companions], source, target)
        for part in self.objectives.keys() & view.parts:
            self.objectives[part].refresh()

    def _add_objective(self, view: ModelView, loaders: Iterator[Loader | None], saves: bool) -> Objective:
        common = view, self.run, self.ranks
        members = [self._add_objective(member, loaders, saves) for member in view.members]
        objective: Objective
        if view.has_custom_loss:
            objective = UpstreamObjective(*common)
        elif members:
            objective = ListObjective(*common, members)
        elif view.is_variational:
            loader = next(loaders)
            batches = None if loader is None else Batches(loader, view.mll, view.wrapper, self.ranks, saves)
            objective = VariationalObjective(*common, batches)
        else:
            objective = (ExactObjective if training_tensors(view.model) else UpstreamObjective)(*common)
        return self.objectives.setdefault(view, objective)

    def _agree_with_the_other_ranks(self, limit: Limit) -> int:
        """Check that all have the same job, and return the least budget. Equal ones lead to the same tiles."""
        view, host = self.view, (socket.gethostname(), physical_device(self.view.device))
        is_sharded, is_held = all(part.is_variational for part in view.parts), self.loader is None
        identity = identity_of(view, with_transforms=not is_held, with_data=not is_sharded)
        identity["held"] = statistics_of(view) if is_held else {}
        hosts, identities = zip(*self.ranks.all_gather((host, identity)), strict=True)
        complaints = {
            "model": "have different models ({}). Build the same on every rank.",
            "held": "have each transformed the data that they hold in their own way ({}). Pass each rank's raw rows as "
            "data_loader=, and all will use rank 0's transforms.",
            "data": "differ ({}). An exact GP needs all its data on every rank.",
        }
        for (rank, theirs), (section, complaint) in itertools.product(enumerate(identities), complaints.items()):
            if found := difference(identities[0][section], theirs[section]):
                raise ValueError(f"Ranks 0 and {rank} {complaint.format(found)}")
        return min(self.ranks.all_gather(limit.resolve(pool_of(view.device).free() // hosts.count(host))))

    def _tidy(self) -> None:
        self.checkpointer.close()
        while self.objectives:
            self.objectives.popitem()[1].close()
        modules = [] if self._is_prepared else list(self.view.mll.modules())
        if not modules or any(map(_may_hold_a_graph, modules)):
            return drop_caches(self.view.mll, and_gradients=True)
        # The walk through all that the model refers to would be a tenth of a small fit.
        for module in modules:
            DropCaches().tidy(module)
            for parameter in own_parameters(module).values():
                parameter.grad = None


def ranks_for(mll: MarginalLogLikelihood, process_group: ProcessGroup | None) -> Ranks:
    """Join the other ranks. This comes before any check, so that they can be told of an error in the checks."""
    device = device_of(mll) if isinstance(mll, torch.nn.Module) else None
    return Ranks(process_group, device, recoverable=(NanError, NotPSDError))


def _may_hold_a_graph(module: torch.nn.Module) -> bool:
    """The libraries' own modules keep none outside their caches, unless their data came with one."""
    if not type(module).__module__.startswith(("gpytorch.", "botorch.", "torch.")):
        return True
    data = [*training_tensors(module), stored_noise(module)] if isinstance(module, ExactGP | Likelihood) else ()
    return any(tensor is not None and tensor.requires_grad for tensor in data)


def _usable_loader(view: ModelView, loader: Loader | None) -> Loader | None:
    if loader is None or view.custom_fit:
        return None
    if view.has_custom_loss:
        warn("data_loader is not used: this model computes its own loss, in compute_custom_loss.")
        return None
    if not all(part.is_variational for part in view.parts):
        warn(
            "data_loader is not used: an exact GP is fitted on the data that it holds. To train on minibatches, use a "
            "variational GP with VariationalELBO."
        )
        return None
    return loader


@contextlib.contextmanager
def _checked_data(view: ModelView, has_loader: bool) -> Iterator[None]:
    """Check the data that the model holds. Inside, and only there, a column of targets is a vector."""
    for part in view.parts:
        if not (has_loader or part.has_custom_loss or part.custom_fit):
            _check_held_data(part)
    with contextlib.ExitStack() as undo:
        for model in _exact_models_of(view):
            undo.callback(setattr, model, "train_targets", model.train_targets)
            squeeze_stored_targets(model)
        yield


def _check_held_data(view: ModelView) -> None:
    tensors = training_tensors(view.model)
    if len(tensors) < 2:
        remedy = "Pass data_loader=..." if view.is_variational else "Call its set_train_data first."
        raise ValueError(f"This {type(view.model).__name__} holds no training inputs and targets. {remedy}")
    for inputs in tensors[:-1]:
        require_finite(inputs.detach(), "The model's train_inputs")
    require_finite(tensors[-1].detach(), "The model's train_targets", may_be_missing=nan_policy_is_set())
    require_labels(tensors[-1], view.mll.likelihood, "The model's train_targets")


def _exact_models_of(view: ModelView) -> list[ExactGP]:
    models = [part.model for part in view.parts if not (part.has_custom_loss or part.custom_fit)]
    return [model for model in models if isinstance(model, ExactGP) and len(training_tensors(model)) > 1]


def plan_of(model: GPyTorchModule, loader: Any, memory_limit: MemoryLimit) -> Plan:
    """Plan the fit of an MLL or of an exact GP, without running it."""
    view = view_of(mll_for(model))
    return Training(view, SINGLE_RANK, loader, memory_limit, Saving()).objectives[view].plan()
