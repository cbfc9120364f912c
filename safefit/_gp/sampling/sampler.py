"""Choosing how to draw from each posterior of one call: whole, on a triangle, or in linear time."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator

import torch
from gpytorch import settings
from gpytorch.models import ExactGP, IndependentModelList
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor
from torch.nn import Module, ModuleList

from safefit._core.backoff import with_backoff
from safefit._core.errors import MemoryBudgetError, warn
from safefit._core.memory.sizes import Limit, format_bytes
from safefit._core.run import Run
from safefit._gp.kernels.tiles import spans
from safefit._gp.posterior.lending import Loan, evaluating, lent_factors
from safefit._gp.posterior.predictor import PlainList
from safefit._gp.sampling.anchors import Anchors
from safefit._gp.sampling.draws import ALL, Draws
from safefit._gp.sampling.exact import Exact
from safefit._gp.sampling.job import REMEDY, Job
from safefit._gp.sampling.joint import Joint
from safefit._gp.sampling.pathwise import Pathwise
from safefit._gp.sampling.roots import Jitter
from safefit._gp.upstream.caches import is_variational_fantasy
from safefit._gp.upstream.posteriors import strategy_set_aside
from safefit._gp.upstream.private import is_ensemble
from safefit._gp.upstream.settings import GPYTORCH_CHOLESKY_SIZE
from safefit._gp.upstream.threads import evaluation_lock, process_settings_kept
from safefit._torch.accelerator import pool_of, preserved_random_state
from safefit._torch.precision import full_precision
from safefit._torch.probing import Probe
from safefit._torch.solves import chunked_solves

# Up to this many points, drawing whole is faster than tiles: with trials first, and with none.
_WHOLE_ROWS, _TINY_ROWS = 600, 1500
# A generous count of the arrays of a joint covariance's size that a model makes. Some kernels make a few per column.
_COPIES, _COPIES_PER_COLUMN = 24, 4
_NOTICEABLE_JITTER = 5e-3
_BACK_OFF = 0.6


@contextlib.contextmanager
def sampling(
    models: list[Module], device: torch.device, limit: Limit, generator: torch.Generator | None
) -> Iterator["Sampler"]:
    """Make one call, inside one budget and with at most one warning, of any draws from `models`."""
    with contextlib.ExitStack() as stack:
        for context in (process_settings_kept(), evaluation_lock()):
            stack.enter_context(context)
        run = stack.enter_context(Run(pool_of(device), limit, is_fit=False))
        for setting in (torch.no_grad(), settings.use_keops(False), evaluating(*models)):
            stack.enter_context(setting)
        stack.enter_context(chunked_solves(device.type != "cpu"))
        stack.enter_context(full_precision())

        def lend(budget: int) -> Loan:
            return stack.enter_context(lent_factors(models[0] if len(models) == 1 else ModuleList(models), run, budget))

        yield (sampler := Sampler(run, lend, device, generator))
        sampler.tell()


class Sampler:
    """Draws from posteriors whose exact GPs get their factors from `lend`, when one first needs them."""

    def __init__(
        self, run: Run, lend: Callable[[int], Loan], device: torch.device, generator: torch.Generator | None
    ) -> None:
        self._run, self._lend, self._device, self._generator = run, lend, device, generator
        self._budget, self._held, self._jitter = run.budget or 0, 0, Jitter()
        self._loan: Loan | None = None
        self._worst: tuple[float, str] | None = None

    def take(self, size: int, remedy: str) -> None:
        """Set bytes of the budget aside for the caller."""
        if size and self._held + size > self._budget:
            raise MemoryBudgetError(2 * (self._held + size), self._budget, remedy)
        self._held += size

    def draw(self, joint: Joint, samples: int) -> Tensor:
        """Return what `rsample` would, on the CPU."""
        generator = self._generator
        state = torch.empty(0) if generator is None else generator.get_state()

        def attempt() -> Tensor:
            if generator is None:
                return self._from_list(joint, samples)
            generator.set_state(state)
            # Deep GPs, likelihoods and some posteriors draw for themselves, from the global generator.
            seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
            with preserved_random_state(self._device, seed):
                return self._from_list(joint, samples)

        def shrink() -> None:
            self._budget = int(_BACK_OFF * min(self._budget, self._held + self._run.pool.free()))
            if self._budget <= self._held:
                raise self._run.ran_out(REMEDY)

        return with_backoff(attempt, shrink, self._run.pool)

    def tell(self) -> None:
        """Say how the draws differ from exact ones, if they do."""
        self._run.strategy = "linear in the points" if self._worst else "exact"
        if self._worst:
            self._run.fall_back(self._worst[1])
        if self._jitter.level > _NOTICEABLE_JITTER:
            warn(
                f"The posterior covariance is not positive definite, so {self._jitter.level:.0%} of its variance was "
                "added to the diagonal. If the model is in float32, use float64.",
                NumericalWarning,
            )

    def _borrow(self) -> Loan:
        if self._loan is None:
            self._loan = self._lend(self._budget - self._held)
            self._held += self._loan.held_bytes
        return self._loan

    def _from_list(self, joint: Joint, samples: int) -> Tensor:
        """The members of a list are independent, so each has the budget to itself."""
        model, home = joint.model, sys.modules.get("botorch.models.model")
        if home and isinstance(model, home.ModelList):
            is_list = joint.transform is None and type(model).posterior.__module__.startswith("botorch.")
        else:
            is_list = isinstance(model, IndependentModelList | PlainList) and not hasattr(model, "posterior")
        if not is_list:
            return self._from_batch(joint, samples)
        likelihoods = getattr(model, "likelihoods", None) or [
            getattr(each, "likelihood", None) for each in model.models
        ]
        parts = []
        for member, likelihood in zip(model.models, likelihoods, strict=True):
            part = self._from_list(dataclasses.replace(joint, model=member, likelihood=likelihood), samples)
            part = part if hasattr(member, "posterior") else part.unsqueeze(-1)
            parts.append(
                part.unsqueeze(-3) if any(map(is_ensemble, model.models)) and not is_ensemble(member) else part
            )
        # Batches broadcast from the right, behind the axis of the samples.
        shape = torch.broadcast_shapes(*(part.shape[1:-1] for part in parts))
        return torch.cat([part.movedim(0, -2).expand(*shape, -1, -1).movedim(-2, 0) for part in parts], -1)

    def _from_batch(self, joint: Joint, samples: int) -> Tensor:
        """Split a batch of X that the model has no batch of its own to broadcast with."""
        if self._is_tiny(joint):
            with strategy_set_aside(joint.model):
                return self._whole(joint, samples)
        self._borrow()
        if self._fits_whole(joint):
            return self._whole(joint, samples)
        if not (shape := joint.batch_shape):
            return self._from_one(joint, samples)
        flat = [x.expand(*shape, -1, -1).flatten(0, -3) for x in joint.points]

        def members(index: int | slice) -> Joint:
            return dataclasses.replace(joint, points=[x[index] for x in flat])

        with preserved_random_state(self._device):
            alone = members(0).at(slice(1))
        if alone.gaussian is None or (alone.axis > 1 and not is_ensemble(joint.model)):
            return self._from_one(joint, samples)
        size = 0
        if joint.count <= _WHOLE_ROWS:
            with contextlib.suppress(MemoryBudgetError), self._trials() as probe:
                size = probe.most(lambda count: self._trial(members(slice(count))), shape.numel()).size
        result = None
        for span in spans(0, shape.numel(), size or 1):
            part = (
                self._whole(members(span), samples) if size else self._from_one(members(span.start), samples)[:, None]
            )
            result = part.new_empty(samples, shape.numel(), *part.shape[2:]) if result is None else result
            result[:, span] = part
        assert result is not None
        return result.unflatten(1, shape)

    def _from_one(self, joint: Joint, samples: int) -> Tensor:
        with self._trials() as probe:
            found = []
            probe.peak(lambda: found.append(joint.trial_layout()))
            if (layout := found[0]) is None:
                probe.require(lambda count: self._trial(joint, count, samples), joint.count)
        if layout is None:
            return self._whole(joint, samples)
        job = Job(joint, layout, self._borrow(), self._run, self._budget, self._held, self._jitter)
        if (exact := Exact.planned(job)) is not None:
            exact.colour(draws := Draws(layout, joint.count, samples, job.like, self._generator))
            return job.finish(draws, exact.is_latent)
        return self._in_linear_time(job, samples)

    def _in_linear_time(self, job: Job, samples: int) -> Tensor:
        """Measure both routes, where both apply, and take the closer."""
        routes: list[Pathwise | Anchors] = [*filter(None, [Pathwise.planned(job, samples)])]
        with contextlib.suppress(*[MemoryBudgetError] * len(routes)):
            routes.append(Anchors(job, samples))
        draws = Draws(job.layout, job.joint.count, samples, job.like, self._generator)
        for each in routes:
            each.measure(draws)
        routes = [route := min(routes, key=lambda each: each.error.largest)]
        del each  # The other route's factor.
        route.colour(draws)
        message = (
            f"Exact draws at {job.joint.count:,} points need over {format_bytes(Exact.least_bytes(job))}, so these "
            f"come from {route.name}. Their means are exact. Measured against the exact posterior, "
            f"their covariances are off by {route.error.typical:.2g} (root mean square) and at most "
            f"{route.error.largest:.2g}, in units of the standard deviations. Allow more memory for the exact result."
        )
        self._worst = max(self._worst or (-1.0, ""), (route.error.largest, message))
        return job.finish(draws, route.is_latent)

    def _whole(self, joint: Joint, samples: int, is_trial: bool = False) -> Tensor:
        if (piece := joint.at()).gaussian is None:
            return piece.source.rsample(torch.Size([samples])).cpu()
        layout, jitter = piece.layout(), Jitter() if is_trial else self._jitter
        root = jitter.root_of(piece.covariance(layout).flatten(0, 1), layout.rows)
        draws = Draws(layout, joint.count, 1 if is_trial else samples, root, None if is_trial else self._generator)
        result = None
        for chunk in draws.chunks(root.shape[:2].numel()):
            centred = (root @ draws.read(ALL, slice(None), chunk)).unflatten(0, layout[:2]).permute(3, 0, 2, 1)
            done = piece.finish(centred).cpu()
            result = draws.space_for((draws.samples, *done.shape[1:]), done.dtype) if result is None else result
            result[chunk] = done
        assert result is not None
        return result

    def _trial(self, joint: Joint, count: int | None = None, samples: int = 1) -> Tensor:
        return self._whole(dataclasses.replace(joint, points=joint.inputs_at(slice(count))), samples, is_trial=True)

    @contextlib.contextmanager
    def _trials(self) -> Iterator[Probe]:
        with preserved_random_state(self._device):
            yield Probe(self._run.pool, self._budget, self._held, REMEDY)

    def _is_tiny(self, joint: Joint) -> bool:
        """Tell a job for which GPyTorch is exact and far inside the budget, and any planning would double the time."""
        model, X = joint.model, joint.points[0]
        targets = model.train_targets if isinstance(model, ExactGP) and not is_variational_fantasy(model) else None
        if targets is None or targets.dim() > 1 or getattr(model, "num_outputs", 1) > 1 or joint.count > _TINY_ROWS:
            return False
        *batch, rows, columns = (model.transform_inputs(X) if hasattr(model, "transform_inputs") else X).shape
        numbers = math.prod(batch) * (rows + len(targets)) ** 2 * (_COPIES + _COPIES_PER_COLUMN * columns)
        is_direct = len(targets) <= min(GPYTORCH_CHOLESKY_SIZE, settings.max_cholesky_size.value())
        return is_direct and self._held + numbers * X.element_size() <= self._budget

    def _fits_whole(self, joint: Joint) -> bool:
        if joint.count > _WHOLE_ROWS:
            return False
        with self._trials() as probe:
            return probe.need(lambda count: self._trial(joint, count), joint.count) <= self._budget
