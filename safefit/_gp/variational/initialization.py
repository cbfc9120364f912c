"""Starting an untrained variational GP at the scales of its data.

The libraries' defaults suit standardised data in a few dimensions. Here the mean, the lengthscales, the signal and
noise variances and the coefficients of an LMC are taken from a sample, where they are still those defaults.
"""

from collections.abc import Iterable, Iterator

import torch
from gpytorch import means, settings
from gpytorch.kernels import Kernel, LinearKernel, PolynomialKernel
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from gpytorch.variational import LMCVariationalStrategy, UnwhitenedVariationalStrategy
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.nn import Module

from safefit._core.errors import warn
from safefit._gp.loaders.batches import Batch
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.private import q_of
from safefit._gp.variational.defaults import Defaults, pooled
from safefit._gp.variational.diagnosis import ADDITIVE_NOISE
from safefit._gp.variational.jitter import NEGLIGIBLE_SHARE
from safefit._gp.variational.latents import (
    inducing_strategy,
    mixing_for,
    on_host,
    prior_variance,
    spread_of,
    target_rows,
    unmixed,
)
from safefit._gp.variational.lengthscales import Regression, Score, choose_lengthscales, lengthscales_of
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.signal_variance import SignalVariance, kernel_inputs
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.state import restore, snapshot

_ROWS, _PART_ROWS = 2048, 1024
# The search uses the first number of inducing points, and the second only if it found nothing.
_SEARCH_POINTS = (96, 512)
# Shares of the targets' variance, where the search has nothing to say.
_SIGNAL, _NOISE = 0.5, 0.5
_NOISE_FLOOR = 1e-4
_DOT_PRODUCTS = (LinearKernel, PolynomialKernel)
_WORTH_MOVING_POINTS = 0.05  # In nats a row.


@torch.no_grad()
def is_untrained(mll: MarginalLogLikelihood) -> bool:
    """Tell whether q(u) is still the prior. Any call of the model sets its flag, so that alone does not tell."""
    strategy = inducing_strategy(mll)
    if strategy is None or not strategy.variational_params_initialized:
        return strategy is not None
    if isinstance(strategy, UnwhitenedVariationalStrategy):
        return False
    q = q_of(strategy)()
    return bool(q.mean.abs().max() < 0.01 and (q.variance - 1).abs().max() < 1e-6)


def initialize(objective: VariationalObjective, sample: Batch, parameters: Iterable[Tensor]) -> None:
    """Start the defaults among `parameters` from `sample`, which is the same on every rank."""
    mll, ranks, parameters = objective.mll, objective.ranks, list(parameters)
    if len(sample.inputs) > 1 or sample.rows < 2:
        return
    q = {id(parameter) for parameter in q_of(inducing_strategy(mll)).parameters()}
    in_q = {name for name, parameter in mll.named_parameters() if id(parameter) in q}

    def state() -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in snapshot(mll, copy=False).items() if name not in in_q}

    @torch.no_grad()
    def attempt() -> None:
        before = state()
        try:
            with preserved_random_state(sample.targets.device, seed=0):
                mll.eval()
                _Initializer(objective, sample.take(slice(0, _ROWS)), Defaults(mll, parameters)).run()
        except BaseException:
            restore(mll, before)
            raise
        finally:
            mll.train()

    objective.with_backoff(attempt)
    if ranks.size > 1:  # Another processor's rounding may have tipped a choice.
        restore(mll, ranks.broadcast(state()))


def spread_out(points: Tensor, x: Tensor) -> None:
    """Part inducing points a little in each column where they are equal, as in a rare flag. That sets their steps."""
    equal = (points == points[..., :1, :]).all(-2, keepdim=True)
    ramp = torch.linspace(-0.1, 0.1, points.size(-2), dtype=points.dtype, device=points.device).unsqueeze(-1)
    points.add_(equal * ramp * x.std(-2, keepdim=True, correction=0))


class _Initializer:
    """One attempt to start a model from a sample."""

    def __init__(self, objective: VariationalObjective, sample: Batch, defaults: Defaults) -> None:
        self._objective, self._sample, self._defaults = objective, sample, defaults
        self._mll, self._model = objective.mll, objective.mll.model
        self._strategy, self._outer = inducing_strategy(self._mll), self._model.variational_strategy
        self._is_wrapped = (
            objective.module is not self._model or type(self._model).__call__ is not ApproximateGP.__call__
        )
        self._has_units = isinstance(self._mll.likelihood, ADDITIVE_NOISE)

    def run(self) -> None:
        targets = target_rows(self._mll, self._sample)
        if targets is None or not self._understands(targets):
            return
        if self._has_units:
            self._start_regression(targets)
            return
        self._start_mean(targets.new_zeros(1), only_drawn=True)
        self._start_kernel(targets, targets.new_ones(()))[0].set(targets.new_ones(()))

    def _start_kernel(self, residual: Tensor, unit: Tensor) -> tuple[SignalVariance, Score | None]:
        """Give the prior the variance `unit`, and choose the lengthscales."""
        inputs = kernel_inputs(self._model, self._parts())
        signal = SignalVariance(inputs, self._defaults)
        signal.set(unit)
        return signal, self._search(inputs, residual, unit)

    def _start_regression(self, targets: Tensor) -> None:
        """Start a model whose latent functions are in the units of the targets."""
        # GPyTorch rounds float32 variances up to 1e-6.
        if settings.min_variance.value(torch.float32) > NEGLIGIBLE_SHARE * spread_of(targets).min() ** 2:
            self._require_float64()
        mixing = self._start_mixing(targets)
        latent = targets if mixing is None else unmixed(targets, mixing)
        residual = self._start_mean(latent)
        variance = spread_of(residual).square()
        signal, found = self._start_kernel(residual, variance)
        signal_share = _SIGNAL if found is None else torch.where(found.beats_constant, found.signal, _SIGNAL)
        noise_share = _NOISE if found is None else torch.where(found.beats_constant, found.noise, _NOISE)
        # What the mean cannot reach is left to the kernel.
        signal.set(signal_share * variance + residual.mean(-1).square())
        noise = noise_share * variance
        if mixing is not None:
            noise = noise @ mixing.square() + (targets - mixing.T @ latent).var(-1)
        self._start_noise(noise, spread_of(targets).square())

    def _understands(self, targets: Tensor) -> bool:
        """Tell whether the model can be started.

        Wrong shapes are left for the fit to explain, and unusual models start as they are.
        """
        points, x = self._strategy.inducing_points, self._sample.inputs[0]
        if getattr(self._outer, "task_dim", -1) != -1 or (variance := prior_variance(self._strategy)) is None:
            return False
        outputs = q_of(self._strategy).batch_shape
        if isinstance(self._outer, LMCVariationalStrategy):
            if len(outputs) > 1 or (self._has_units and targets.shape[:-1] != (self._outer.num_tasks,)):
                return False
        elif self._has_units and targets.shape[:-1] != outputs[len(outputs) + 1 - targets.dim() :]:
            return False
        if not self._is_wrapped:
            return x.size(-1) == points.size(-1) and x.shape[:-2] in ((), outputs)
        # A wrapper that rescales the GP's output has its own idea of the units.
        output = scratch_copy(self._objective.module).eval()(x[..., :8, :])
        return self._has_units and bool(0.1 < on_host(output.variance).mean() / variance.mean() < 10)

    def _require_float64(self) -> None:
        """Have a fit in float32 done again in float64, where the device has that."""
        if self._objective.view.can_upcast:
            raise NotPSDError("float32 is too coarse for this model on these data.")

    def _parts(self) -> Iterator[Tensor]:
        """Yield the GP's inputs.

        What a wrapper makes of the rows is not known, so there the inducing points stand in.
        """
        if self._is_wrapped:
            yield self._strategy.inducing_points[..., :64, :]
            return
        for part in self._objective.parts_of(self._sample, max(1, min(_PART_ROWS, self._objective.most_rows // 2))):
            self._objective.run.show_progress()
            yield part.inputs[0]

    def _start_mixing(self, targets: Tensor) -> Tensor | None:
        if not isinstance(self._outer, LMCVariationalStrategy):
            return None
        coefficients = self._outer.lmc_coefficients
        if self._defaults.drew(coefficients):
            coefficients.copy_(mixing_for(targets, on_host(coefficients)))
        return on_host(coefficients)

    def _start_mean(self, latent: Tensor, only_drawn: bool = False) -> Tensor:
        """Start the mean function, and return what it leaves of `latent`."""

        def residual() -> Tensor:
            mean = torch.cat([on_host(self._model.forward(x).mean) for x in self._parts()], -1)
            return latent - (mean.mean(-1, keepdim=True) if self._is_wrapped else mean)

        for module in self._model.modules():
            if isinstance(module, means.LinearMean) and self._defaults.drew(module.weights):
                # Random weights are kept unless they are far worse than none, for they may be the user's after all.
                if bool((residual().square().mean(-1) > 4 * spread_of(latent).square()).any()):
                    module.weights.zero_()
                    if self._defaults.drew(module.bias):
                        module.bias.add_(pooled(residual().mean(-1, keepdim=True), module.bias.shape).to(module.bias))
            elif isinstance(module, means.ConstantMean) and not only_drawn:
                self._defaults.replace(module, "raw_constant", pooled(residual().mean(-1), module.raw_constant.shape))
        return residual()

    def _search(self, inputs: dict[Kernel, Tensor], residual: Tensor, unit: Tensor) -> Score | None:
        """Choose the lengthscales and the inducing points, unless a network that is yet to be trained feeds them."""
        if self._is_wrapped or any(map(_is_trained_network, self._model.modules())):
            return None
        if any(isinstance(kernel, _DOT_PRODUCTS) and _dot_products_lose_a_column(x) for kernel, x in inputs.items()):
            self._require_float64()  # In float32, predicted variances would come out negative.
            warn(
                "A linear or polynomial kernel weighs its columns by their sizes, and some of these vary little beside "
                "the largest, so the fit may ignore them. Standardise the inputs (in BoTorch, with Normalize)."
            )
        points, x = self._strategy.inducing_points, self._sample.inputs[0]
        count, prior = points.size(-2), prior_variance(self._strategy)
        assert prior is not None
        if residual.shape[:-1] != prior.shape[prior.dim() + 1 - residual.dim() :] or not self._has_units:
            # Which latent function will serve which target is not known, so each is scored on all.
            residual = residual.reshape(-1, *[1] * prior.dim(), residual.size(-1))
        is_stuck = self._has_units and bool(((prior / unit).log().abs() > 3).any())
        regression = Regression(self._mll, self._parts, residual, prior / unit if is_stuck else None)
        lengths = lengthscales_of(inputs, regression.targets, self._defaults)
        may_move = self._defaults.trains(points) and x.dim() <= points.dim() and self._sample.rows >= count
        start = x[..., -count:, :] if may_move else points
        for used in sorted({min(count, most) for most in _SEARCH_POINTS}):
            chosen = torch.arange(used, device=points.device) * count // used
            found = choose_lengthscales(lengths, self._defaults, regression, start[..., chosen, :])
            if found.beats_constant.any():
                break
        if may_move:
            if (
                _lie_outside(points, x)
                or (regression.score(points[..., chosen, :]).loss - found.loss).mean() > _WORTH_MOVING_POINTS
            ):
                points.copy_(start)
            spread_out(points, x)
        return found

    def _start_noise(self, noise: Tensor, variance: Tensor) -> None:
        likelihood, defaults = self._mll.likelihood, self._defaults
        by_task = hasattr(likelihood, "raw_task_noises") or hasattr(likelihood, "task_noise_covar_factor")
        if (factor := getattr(likelihood, "task_noise_covar_factor", None)) is not None and defaults.drew(factor):
            factor.mul_((pooled(noise, factor.shape[:-1]) / factor.size(-1)).sqrt().unsqueeze(-1).to(factor))
        owners = (likelihood, getattr(likelihood, "noise_covar", None), getattr(likelihood, "second_noise_covar", None))
        for owner, name in [*((owner, "raw_noise") for owner in owners), (likelihood, "raw_task_noises")]:
            if not defaults.has(owner, name):
                continue
            if NEGLIGIBLE_SHARE * (least := float(variance.min())) < _NOISE_FLOOR and defaults.lower_floor(
                owner, name, _NOISE_FLOOR, least
            ):
                self._objective.run.note(f"The targets are small, so the noise may go down to {least * 1e-4:.2g}.")
            if name == "raw_task_noises":
                value = noise
            elif hasattr(likelihood, "num_tasks"):  # This noise is common to all the tasks.
                value = noise.amin(-1, keepdim=True) * (0.1 if by_task else 1.0)
            else:
                value = noise.unsqueeze(-1)
            defaults.replace(owner, name, pooled(value, getattr(owner, name).shape))


def _is_trained_network(module: Module) -> bool:
    is_of_the_gp = hasattr(module, "constraint_for_parameter_name")
    return not is_of_the_gp and any(parameter.requires_grad for parameter in module.parameters(recurse=False))


def _dot_products_lose_a_column(x: Tensor) -> bool:
    """Tell whether a column varies by less than float32 resolves beside the others' sizes and its own offset."""
    x = on_host(x)
    variance, rounding = x.var(-2), torch.finfo(torch.float32).eps * x.square().sum(-1).mean()
    return bool(((variance > 0) & (variance < 100 * rounding)).any())


def _lie_outside(points: Tensor, x: Tensor) -> bool:
    """Tell whether, in some column, the points are in other units than the rows. Their spread sets their steps."""
    points, x = on_host(points), on_host(x)
    spread, own = x.std(-2), points.std(-2, correction=0)
    far = (points.mean(-2) - x.mean(-2)).abs() > 5 * spread
    return bool(((far | (own > 10 * spread) | ((own > 0) & (own < spread / 30))) & (spread > 0)).any())
