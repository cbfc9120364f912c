"""The objective of a variational GP. A batch that does not fit is split, and the step stays the same."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from gpytorch.mlls import DeepApproximateMLL, MarginalLogLikelihood
from gpytorch.models.deep_gps import DeepGPLayer
from gpytorch.settings import num_likelihood_samples, use_keops
from gpytorch.utils.grid import ScaleToBounds
from gpytorch.variational import (
    NNVariationalStrategy,
    UnwhitenedVariationalStrategy,
    VariationalStrategy,
)
from torch import Tensor

from safefit._core.errors import MemoryBudgetError
from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.loaders.batches import Batch, Batches
from safefit._gp.loaders.targets import aligned_targets
from safefit._gp.objective import Objective
from safefit._gp.upstream.caches import drop_caches, scratch_copy
from safefit._gp.upstream.interruptions import active_dims_kept
from safefit._gp.upstream.models import training_tensors
from safefit._gp.upstream.private import VariationalDistribution, VariationalStrategyBase, q_of
from safefit._gp.upstream.view import ModelView
from safefit._gp.variational.noise import noise_applied, with_stored_noise
from safefit._gp.variational.planning import FEWEST_ROWS, Footprint
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.distributed import Ranks
from safefit._torch.probing import Probe, growth_of

_USUAL = (VariationalStrategy, UnwhitenedVariationalStrategy)
_STATE_COPIES = 3  # Of the parameters: an optimiser's two moments, and what a failed step goes back to.


class VariationalObjective(Objective):
    """Minus the ELBO (Hensman et al. 2013) over the loader's batches, or else over the data that the model holds.

    Attributes:
        module: What is called on the inputs: the GP, or the user's wrapper of it.
        has_neighbours: Whether it is a nearest-neighbour GP, which picks its own rows and so cannot be tried out.
    """

    def __init__(self, view: ModelView, run: Run, ranks: Ranks, batches: Batches | None) -> None:
        super().__init__(view, run, ranks)
        self.batches, self.module = batches, view.network or view.model
        self.has_neighbours = any(isinstance(module, NNVariationalStrategy) for module in view.mll.modules())
        self.footprint = _footprint_of(view)
        self.most_rows = self.footprint.rows_within(self.budget)
        self._batch: Batch | None = None
        self._rows_tried, self._most_samples = 0, sys.maxsize
        self._rows_measured = 0
        self._was_split = self._shares_its_start = False

    @property
    def strategy(self) -> str:
        name = "upstream's closure" if self.batches is None else "minibatches"
        return f"{name} in parts of up to {self.most_rows:,} rows" if self._was_split else name

    def plan(self) -> Plan:
        held = [] if self.batches is not None else training_tensors(self.mll.model)
        rows = held[0].size(-2) if held else getattr(self.batches and self.batches.loader, "batch_size", None) or 1024
        details = f"{self.footprint.inducing:,} inducing points, batches of {rows:,} rows"
        details += f" in parts of up to {self.most_rows:,}" if rows > self.most_rows else ""
        footprint, rows = self.footprint, min(rows, self.most_rows)
        if _averages_samples(self.view):
            samples = footprint.samples_within(self.budget, rows, num_likelihood_samples.value())
            footprint, details = (
                dataclasses.replace(footprint, samples=samples),
                f"{details}, {samples} samples at once",
            )
        needed = min(self.budget, footprint.bytes_for(rows))
        return Plan("variational", details, self.run.pool.name, needed, self.budget)

    def next_batch(self) -> None:
        if self.batches is not None:
            self._batch = None  # Two batches are never held at once.
            self._batch = self.batches.for_next_step()

    def refresh(self) -> None:
        self.footprint, self._rows_measured = _footprint_of(self.view), 0
        self.most_rows = min(self.most_rows, self.footprint.rows_within(self.budget))
        if self.batches is not None:
            self.batches.refresh()
            self._batch = self._batch and self._batch.to(self.view.dtype)

    def close(self) -> None:
        self._batch = None
        if self.batches is not None:
            self.batches.close()

    def shrink(self) -> None:
        self._rows_tried = max(self.ranks.all_gather(self._rows_tried))
        if self._rows_tried <= FEWEST_ROWS:
            raise self.run.ran_out("Free some memory, or use fewer inducing points.")
        self.most_rows = self._rows_tried = max(FEWEST_ROWS, self._rows_tried // 2)
        self.run.note(f"Ran out of memory, and went on with at most {self.most_rows:,} rows at once.")

    def parts_of(self, batch: Batch, most_rows: int | None = None) -> Iterable[Batch]:
        """Split a batch into equal parts that fit."""
        count = math.ceil(batch.rows / min(self.most_rows, most_rows or self.most_rows))
        self._rows_tried = math.ceil(batch.rows / count)
        if count == 1:
            return [batch]
        whole = with_stored_noise(batch, self.mll.likelihood)
        edges = [batch.rows * index // count for index in range(count + 1)]
        return (whole.take(slice(start, stop)) for start, stop in itertools.pairwise(edges))

    def backward(self, weight: float, kwargs: Mapping[str, Any]) -> Tensor:
        model, batch = self.mll.model, self._batch
        if self.batches is None:
            batch = Batch(tuple(model.train_inputs), model.train_targets, (), {})
            step_rows = self.ranks.sum(batch.rows)
        else:
            step_rows = self.batches.step_rows
        batch = batch and dataclasses.replace(batch, keywords={**batch.keywords, **kwargs})
        self.share_start(batch)
        if batch is None:
            return torch.zeros((), dtype=self.view.dtype, device=self.view.device)
        if min(batch.rows, self.most_rows) > self._rows_measured and not self.has_neighbours:
            measured = self._measured_backward(batch, weight, step_rows)
            self._rows_measured = batch.rows
            return measured
        return self._backward_in_parts(batch, weight, step_rows)

    def _backward_in_parts(self, batch: Batch, weight: float, step_rows: int) -> Tensor:
        total = torch.zeros((), dtype=self.view.dtype, device=self.view.device)
        if batch.rows > self.most_rows and not self._was_split:
            self._was_split = True
            if any(_mixes_rows(module) for module in self.view.modules().modules()):
                self.run.fall_back("Batches are split to fit in memory, which changes what a step of this model sees.")
        # A part's loss is a mean over rows and samples plus the KL and prior terms, so the shares count those once.
        for part in self.parts_of(batch):
            for share in self._shares_of_samples(part.rows):
                loss = _loss_of(self.mll, self.module, part) * (share * self.ranks.size * part.rows / step_rows)
                (weight * loss.sum()).backward()
                total = total + loss.detach()
                del loss
        return total if self.batches is None else total.sum()

    def _shares_of_samples(self, rows: int) -> Iterator[float]:
        """Send a deep GP's samples through in parts that fit, and yield the share of each while it is in force."""
        if not _averages_samples(self.view):
            yield 1.0
            return
        samples = num_likelihood_samples.value()
        most = self.footprint.samples_within(self.budget, rows, min(samples, self._most_samples))
        for start in range(0, samples, most):
            with num_likelihood_samples(count := min(most, samples - start)):
                yield count / samples

    def share_start(self, batch: Batch | None = None) -> None:
        """Give all ranks the starting state of rank 0.

        The first batch may move inducing points, and the first call draws q(u) at random.
        """
        if self.ranks.size == 1 or self._shares_its_start:
            return
        if batch is not None and not all(getattr(m, "variational_params_initialized", 1) for m in self.mll.modules()):
            with torch.no_grad():
                _loss_of(self.mll, self.module, with_stored_noise(batch, self.mll.likelihood).take(slice(0, 8)))
        self.ranks.broadcast_state(self.view.modules(with_transforms=self.batches is not None))
        self._shares_its_start = True

    def _measured_backward(self, batch: Batch, weight: float, step_rows: int) -> Tensor:
        """Take the first step on so many rows, which is when the footprint is put to the test.

        What it covers is simply run, and stopped should it near the limit. Anything else is probed first.
        """
        self._rows_tried = min(batch.rows, self.most_rows)
        for _ in range(0 if _has_network(self.view) else 2):
            if (loss := self._guarded_backward(batch, weight, step_rows)) is not None:
                return loss
            self.most_rows = max(FEWEST_ROWS, min(batch.rows, self.most_rows) * 2 // 3)
        self._probe(batch)
        return self._backward_in_parts(batch, weight, step_rows)

    def _guarded_backward(self, batch: Batch, weight: float, step_rows: int) -> Tensor | None:
        """Return the loss, or None if it had to be stopped. The gradients are then as they were."""
        losses: list[Tensor] = []
        gradients = {each: None if each.grad is None else each.grad.clone() for each in self.mll.parameters()}
        try:
            with active_dims_kept(self.mll):
                self._new_probe().peak(lambda: losses.append(self._backward_in_parts(batch, weight, step_rows)))
        except MemoryBudgetError:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            drop_caches(self.mll)
            return None
        return losses[0]

    def _probe(self, batch: Batch) -> None:
        """Find the most rows that fit, on a scratch copy."""
        (twin, module), sample = scratch_copy((self.mll, self.module)), with_stored_noise(batch, self.mll.likelihood)
        self._most_samples, wanted = 1, min(batch.rows, self.most_rows)

        def step(rows: int) -> None:
            with active_dims_kept(twin), num_likelihood_samples(1) if _averages_samples(self.view) else nullcontext():
                _loss_of(twin, module, sample.take(slice(0, rows))).sum().backward()
            drop_caches((twin, module), and_gradients=True)

        with preserved_random_state(self.view.device):
            found = (probe := self._new_probe()).most(step, wanted, min(FEWEST_ROWS, wanted))
        room = max(1, int(probe.times_that_fit(found.bytes))) if found.size == wanted else 1
        self._most_samples = room
        self.most_rows = min(self.most_rows, found.size * (1 if _averages_samples(self.view) else room))

    def _new_probe(self) -> Probe:
        held = _STATE_COPIES * sum(each.nbytes for each in self.view.modules().parameters() if each.requires_grad)
        return Probe(self.run.pool, self.budget, held, "Raise memory_limit or free some memory.")


def _loss_of(mll: MarginalLogLikelihood, module: torch.nn.Module, batch: Batch) -> Tensor:
    output = module(*batch.inputs)
    if not isinstance(output, torch.distributions.Distribution):
        raise TypeError(
            f"{type(module).__name__} returned a {type(output).__name__}. Its forward must return the GP's output."
        )
    targets = aligned_targets(batch.targets, output, mll.likelihood)
    with noise_applied(batch, mll.likelihood) as keywords:
        terms = mll(output, targets, *batch.arguments, **keywords)
    if isinstance(terms, tuple):  # combine_terms=False
        likelihood, divergence, prior, *added = terms
        return divergence + sum(added) - likelihood - prior
    return -terms


def _mixes_rows(module: torch.nn.Module) -> bool:
    kinds = torch.nn.modules.batchnorm._BatchNorm | NNVariationalStrategy | ScaleToBounds
    return isinstance(module, kinds) and module.training


def _has_network(view: ModelView) -> bool:
    """Tell whether the model has any of torch's own layers, of which the footprint knows nothing."""
    return view.network is not None or any(
        type(module).__module__.startswith("torch.nn") and not list(module.children()) and list(module.parameters())
        for module in view.mll.modules()
    )


def _averages_samples(view: ModelView) -> bool:
    """Tell whether the loss is a mean over the samples of a deep GP, which may then be drawn in parts."""
    return type(view.mll) is DeepApproximateMLL and not any(hasattr(m, "num_quad_sites") for m in view.mll.modules())


def _footprint_of(view: ModelView) -> Footprint:
    layers: list[tuple[int, int]] = []
    sampled: list[tuple[int, int]] = []
    in_q, kernel_entry, samples, is_usual = 0, 0.0, 1, True
    for strategy in view.mll.modules():
        q = q_of(strategy)
        if isinstance(q, VariationalDistribution) and not isinstance(strategy, NNVariationalStrategy):
            layer = getattr(strategy, "model", None)
            is_sampled = isinstance(layer, DeepGPLayer) and bool(layers)
            (sampled if is_sampled else layers).append((q.num_inducing_points, q.batch_shape.numel()))
            if is_sampled and not _averages_samples(view):
                samples = getattr(layer, "num_quad_sites", num_likelihood_samples.value())
            kernel_entry = max(kernel_entry, _kernel_entry_of(strategy) / q.batch_shape.numel())
            is_usual &= type(strategy) in _USUAL
            in_q += sum(parameter.numel() for parameter in q.parameters())
    others = sum(parameter.numel() for parameter in view.modules().parameters()) - in_q
    return Footprint(
        tuple(layers),
        others,
        view.dtype.itemsize,
        view.device.type == "cpu",
        kernel_entry,
        tuple(sampled),
        samples,
        is_usual,
    )


@torch.no_grad()
def _kernel_entry_of(strategy: VariationalStrategyBase) -> float:
    """Measure the bytes that a kernel takes for an entry.

    It is tried on the inducing points, which are all the inputs that are known before the loader is read.
    """
    if type(strategy) not in _USUAL:
        return 0.0
    points, twin = strategy.inducing_points, scratch_copy(strategy.model)

    def covariance(count: int) -> Tensor:
        chosen = torch.arange(count, device=points.device) % points.size(-2)
        return twin.forward(points[..., chosen, :]).lazy_covariance_matrix.to_dense()

    try:
        with preserved_random_state(points.device), use_keops(False):
            return growth_of(covariance, 8).quadratic
    except TypeError:  # Its forward takes further arguments.
        return 0.0
