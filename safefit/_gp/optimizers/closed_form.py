"""The default fit of a sparse Gaussian regression: L-BFGS on the collapsed bound, then q(u) in closed form."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sized

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.checkpointer import Checkpointer
from safefit._gp.loaders.batches import Batch
from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.coordinates import Coordinates
from safefit._gp.optimizers.minimize import scaled_minimize
from safefit._gp.optimizers.schedule import Schedule, Work, stage_sizes
from safefit._gp.variational.collapsed import Data, Optimum, backward_bound, best_q, prior_loss
from safefit._gp.variational.diagnosis import warn_if_constant, warn_if_rounded
from safefit._gp.variational.initialization import initialize, is_untrained, spread_out
from safefit._gp.variational.jitter import Jitter, jitter_of, rounding_of
from safefit._gp.variational.latents import spread_of, target_rows
from safefit._gp.variational.noise import with_stored_noise
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.sampling import fair_sample, regrouped, sample_size
from safefit._gp.variational.sparse import SparseGP, as_sparse_gp
from safefit._torch.results import OptimizationStatus, make_result

_LARGEST_SAMPLE = 65_536
_CHUNK_ENTRIES = 2**19
_MOST_ROWS_ON_A_DEVICE = 130_000  # Each row is a right-hand side, and this is still far from cuBLAS's limit.
# Of more inducing points than this, the first stage uses a part. It then knows whether the rest are worth moving.
_MOST_INDUCING_AT_FIRST = 512
_NEGLIGIBLE_SLACK = 1e-3
_CLEARLY_BETTER = 1e-3
_INDUCING_SCALE = 3.0


class ClosedForm(Optimizer):
    """Titsias (2009), in stages on ever more rows. It reads the loader several times, so that cannot be an iterator."""

    name, accepts = "closed-form q(u) and L-BFGS on the collapsed bound", ()

    def applies(self, problem: Problem) -> bool:
        request, can_reread = problem.request, not isinstance(problem.training.loader, Iterator | None)
        is_default = not (request.routine or request.settings or request.closure_kwargs or problem.view.network)
        return is_default and can_reread and as_sparse_gp(problem.view.mll) is not None

    def run(self, problem: Problem) -> Outcome:
        gp, objective, steps_before = as_sparse_gp(problem.view.mll), problem.objective, problem.run.steps
        assert gp is not None
        assert isinstance(objective, VariationalObjective)
        self._stages = _Stages(gp, objective, problem.checkpointer)
        message, run = self._stages.run(), problem.run
        return Outcome(make_result(run.steps - steps_before, run.loss or 0.0, OptimizationStatus.SUCCESS, 0.0, message))

    def state_dict(self) -> dict[str, float]:
        return self._stages.state_dict()


class _Stages:
    def __init__(self, gp: SparseGP, objective: VariationalObjective, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._entry = checkpointer, names.STAGES.format(objective.view.name)
        self._ranks, self._schedule, self._stage, self._rows = objective.ranks, Schedule(), 0, 0
        self._gp, self._objective, self._run = gp, objective, objective.run
        in_q = {id(parameter) for parameter in gp.q.parameters()}
        self._parameters = {name: p for name, p in objective.view.trainable().items() if id(p) not in in_q}
        self._points = gp.strategy.inducing_points
        self._inducing = self._used = self._points.size(-2)
        self._slack = math.inf
        self._kept_rows: list[Batch] | None = None
        self._sample, self._total = fair_sample(
            self._epoch, lambda b: sample_size(objective, b, _LARGEST_SAMPLE), self._ranks
        )
        objective.share_start()
        self._jitter = Jitter(objective, checkpointer)
        targets = target_rows(gp.mll, self._sample)
        self._spread = torch.ones(()) if targets is None else spread_of(targets)
        self._twice_the_variance = 2 * self._spread.double().square().to(self._points.device)

    def state_dict(self) -> dict[str, float]:
        reached = {"stage": self._stage, "rows": self._rows, "inducing": self._used}
        return reached | {"allowance": self._schedule.left, "slack": self._slack}

    def run(self) -> str:
        """Fit, and say why it ended."""
        if not self._objective.with_backoff(torch.no_grad()(lambda: self._gp.describes(self._sample))):
            raise GiveWay
        warn_if_rounded(self._sample.take(slice(0, 4096)))
        with self._jitter.kept():
            most_rows = self._fit()
            self._jitter.try_default()
        warn_if_constant(self._objective, self._sample)
        searched = f"more steps on {most_rows:,} rows would not pay" if most_rows else "nothing else is to be fitted"
        return f"q(u) is optimal for all {self._total:,} rows, and {searched}"

    def _fit(self) -> int:
        sizes = stage_sizes(self._inducing, self._sample.rows, self._total)
        if self._checkpointer.recall(self._entry) is None:  # Ctrl-C in here leaves the model untrained.
            if is_untrained(self._gp.mll):
                initialize(self._objective, self._sample, self._parameters.values())
            self._jitter.follow(self._sample)
        try:
            most_rows = self._optimise(sizes) if self._parameters else 0
            self._set_q(self._data(self._total))
        except KeyboardInterrupt as interrupt:
            self._ranks.fail(interrupt)
            self._set_q(self._data(sizes[0]))  # The q(u) from before means nothing beside the new hyperparameters.
            raise
        if not math.isfinite(self._run.loss or 0):
            raise NanError("The loss is not finite.")
        return most_rows

    def _optimise(self, sizes: list[int]) -> int:
        """Run the stages that pay, and return the most rows that one used."""
        stages = [(size, self._inducing) for size in sizes]
        if self._inducing > _MOST_INDUCING_AT_FIRST:
            stages.insert(0, (sizes[0], _MOST_INDUCING_AT_FIRST))
        work = Work(self._inducing, self._gp.q.batch_shape.numel(), self._points.element_size())
        schedule, self._used = self._schedule, stages[0][1]
        state = self._checkpointer.recall(self._entry)
        if state is None:
            if is_untrained(self._gp.mll):
                self._choose_start(self._data(sizes[0]))
            first = 0
        else:
            first, self._rows, schedule.left = state["stage"], state["rows"], state["allowance"]
            self._used, self._slack = state["inducing"], state["slack"]

        for index in range(first, len(stages)):
            rows, inducing = stages[index]
            if self._slack < _NEGLIGIBLE_SLACK:
                inducing = self._used
            gain = math.inf if index == first else self._likely_gain(self._rows, rows, inducing)
            if schedule.begin(work.evaluation(rows, inducing), len(stages) - index, gain):
                self._stage, self._rows, self._used = index, rows, inducing
                self._checkpointer.track(self._entry, self.state_dict)
                self._run_stage(rows)
        return self._rows

    def _likely_gain(self, rows_so_far: int, rows: int, inducing: int) -> float:
        """Estimate what a stage would gain. A fit of p numbers to n rows falls short by about p / 2n nats a row."""
        if not rows_so_far:
            return math.inf
        if inducing > self._used:
            return self._slack
        counts = {id(parameter): parameter.numel() for parameter in self._parameters.values()}
        shortfall = (1 / rows_so_far - 1 / rows) / 2
        of_points = min(self._slack, counts.pop(id(self._points), 0) * shortfall)
        return of_points + sum(counts.values()) * shortfall

    def _run_stage(self, rows: int) -> None:
        data, slack = self._data(rows), math.inf

        def closure() -> tuple[Tensor, list[Tensor | None]]:
            nonlocal slack
            loss, slack = self._objective.with_backoff(lambda: self._backward(data), rows=rows).tolist()
            self._schedule.record(loss)
            self._run.advance(loss)
            return torch.tensor(loss, dtype=torch.float64, device="cpu"), []

        def on_best() -> None:
            self._slack = slack
            self._checkpointer.save_if_due()

        coordinates = Coordinates(self._gp.mll, self._parameters, self._spread, _INDUCING_SCALE)
        options, bounds = {"maxls": 6, "maxcor": 20, "ftol": 1e-9}, self._objective.view.bounds()
        scaled_minimize(closure, coordinates, bounds, on_best, options=options, stop=self._schedule.is_over)

    def _backward(self, data: Data) -> Tensor:
        """Differentiate the bound. Return it and its slack in one tensor, which the host waits for once."""
        loss, slack = backward_bound(self._gp, self._used_points, data)
        # The bound is computed in float64, but the model will predict in its own dtype. There, a signal variance far
        # above the data's makes rounding errors that are larger than the jitter, so the search is kept from it.
        safe = jitter_of(self._gp.strategy).squeeze(-1) / rounding_of(self._gp.strategy)
        highest = torch.maximum(safe, self._twice_the_variance)
        penalty = 0.1 * (self._gp.signal_variance() / highest).log().relu().square().sum()
        if penalty.requires_grad:
            penalty.backward()
        return torch.stack([self._objective.averaged(loss + penalty.detach()), slack])

    def _used_points(self) -> Tensor:
        if self._used == self._inducing:
            return self._points
        return self._points[..., torch.arange(self._used, device=self._points.device) * self._inducing // self._used, :]

    @torch.no_grad()
    def _choose_start(self, data: Data) -> None:
        """Try sampled rows as inducing points. Repeated ones, or those from one corner, trap a local search."""
        points, x = self._points, self._sample.inputs[0]
        if not (points.requires_grad and self._sample.rows >= self._inducing and x.dim() <= points.dim()):
            return
        given, given_loss = points.clone(), self._loss_at_start(data)
        points.copy_(x[..., -self._inducing :, :])
        if not self._loss_at_start(data) < given_loss - _CLEARLY_BETTER:
            points.copy_(given)
        spread_out(points, x)

    def _loss_at_start(self, data: Data) -> float:
        with contextlib.suppress(NotPSDError):
            return float(self._objective.with_backoff(lambda: self._best_q(self._used_points(), data, False)).loss)
        return math.inf

    @torch.no_grad()
    def _best_q(self, points: Tensor, data: Data, as_model: bool) -> Optimum:
        factor = psd_safe_cholesky(self._gp.inducing_covariance(points, as_model))
        return best_q(self._gp, factor, points, data)

    def _set_q(self, data: Data) -> None:
        @torch.no_grad()
        def solve() -> float:
            best = self._best_q(self._points, data, as_model=True)
            root = best.covariance_root()
            self._gp.q.variational_mean.copy_(best.mean)
            self._gp.q.chol_variational_covar.copy_(root)
            self._gp.strategy.variational_params_initialized.fill_(1)
            return float(best.loss + prior_loss(self._gp, data.population))

        self._run.advance(self._objective.with_backoff(solve))

    def _data(self, rows: int) -> Data:
        """Choose `rows` of the data. They stand for as much of `num_data` as they are of the loader's rows."""

        def chunks() -> Iterator[Batch]:
            whole = [self._sample.take(self._ranks.shard_of(rows))] if rows <= self._sample.rows else self._all_rows()
            for batch in regrouped((batch for batch in whole if batch.rows), self._chunk_rows):
                for part in self._objective.parts_of(batch, self._chunk_rows()):
                    self._run.show_progress()
                    yield part

        return Data(chunks, self._gp.mll.num_data * rows / self._total, self._ranks)

    def _all_rows(self) -> Iterable[Batch]:
        """Read the loader. A device keeps its rows if they are small beside the budget, to save a copy a batch."""
        size = sum(tensor.nbytes for tensor in self._sample.tensors()) * self._total / self._sample.rows
        if self._kept_rows is None and not self._points.is_cpu and size < self._objective.budget / 32:
            self._kept_rows = list(regrouped(self._epoch(), self._chunk_rows))
        return self._kept_rows or self._epoch()

    def _chunk_rows(self) -> int:
        """Size a chunk: for the processor's cache on the host, and for the fewest launches on a device."""
        fastest = max(1024, min(8192, _CHUNK_ENTRIES // self._used)) if self._points.is_cpu else _MOST_ROWS_ON_A_DEVICE
        return max(1, min(self._objective.most_rows // 2, fastest))

    def _epoch(self) -> Iterable[Batch]:
        batches, mll, rows = self._objective.batches, self._gp.mll, 0
        assert batches is not None
        # A stream may never end. One with a known length does, whatever num_data says.
        most = math.inf if isinstance(getattr(batches.loader, "dataset", batches.loader), Sized) else 3 * mll.num_data
        for batch in batches.epoch():
            self._run.show_progress()
            yield with_stored_noise(batch, mll.likelihood)
            if (rows := rows + batch.rows) >= max(most, _LARGEST_SAMPLE):
                return
