"""A strategy's jitter, in the units of the data.

GPyTorch adds a fixed 1e-4 in float32, or 1e-6 in float64, to the inducing covariance and to every predicted variance.
That drowns small targets, and is lost in the rounding of large ones.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from gpytorch import settings
from gpytorch.variational import CholeskyVariationalDistribution, LMCVariationalStrategy, VariationalStrategy
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.checkpointer import Checkpointer
from safefit._gp.loaders.batches import Batch
from safefit._gp.upstream.private import VariationalStrategyBase, own_jitter, q_of
from safefit._gp.upstream.view import ModelView
from safefit._gp.variational.diagnosis import ADDITIVE_NOISE
from safefit._gp.variational.latents import inducing_strategy, prior_variance, spread_of, target_rows
from safefit._gp.variational.objective import VariationalObjective

# Of the targets' variance. A jitter or a floor on the noise that is below this does little harm.
NEGLIGIBLE_SHARE = 2.5e-3


def jitter_of(strategy: VariationalStrategyBase) -> Tensor:
    """Return a strategy's jitter in float64, as a number or as a column with an entry for each latent function."""
    value, like = strategy.jitter_val, {"dtype": torch.float64, "device": strategy.inducing_points.device}
    # The host waits for a copy to a device, and not for a fill.
    return torch.full((), value, **like) if isinstance(value, float) else torch.tensor(value, **like)


def rounding_of(strategy: VariationalStrategyBase) -> float:
    """Estimate the error in the eigenvalues of the inducing covariance, as a share of the prior's variance."""
    points = strategy.inducing_points
    return 4 * torch.finfo(points.dtype).eps * math.sqrt(points.size(-2))


def resume_jitter(view: ModelView, checkpointer: Checkpointer) -> None:
    """Give the model the jitter that its checkpoint was written with. It is neither a parameter nor a buffer."""
    for path, value in (checkpointer.recall(names.JITTER.format(view.name)) or {}).items():
        view.mll.get_submodule(path).jitter_val = value


class Jitter:
    """The jitters of one fit, where they are GPyTorch's defaults and do not suit the targets."""

    def __init__(self, objective: VariationalObjective, checkpointer: Checkpointer) -> None:
        self._objective, self._mll, self._checkpointer = objective, objective.mll, checkpointer
        self._strategy = inducing_strategy(self._mll)
        self._paths = {module: path for path, module in self._mll.named_modules()}
        self._values: dict[str, object] = {}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Keep the jitters through a fit.

        An error undoes any change, and one that has to outlive the fit is announced.
        """
        entry = names.JITTER.format(self._objective.view.name)
        given = {module: own_jitter(module) for module in self._paths if isinstance(module, VariationalStrategyBase)}
        self._values.update(self._checkpointer.recall(entry) or {})
        resume_jitter(self._objective.view, self._checkpointer)
        self._checkpointer.track(entry, self._values.copy)
        try:
            yield
        except Exception:
            self._values.clear()
            for strategy, value in given.items():
                strategy.jitter_val = value
            raise
        for path, value in self._values.items():
            self._objective.run.fall_back(
                f"GPyTorch's jitter does not suit targets of this scale, so {path}.jitter_val is now {value}. Copies "
                "and pickles keep it, but a state_dict does not: set it again on a model that you load one into, or "
                "standardise the targets."
            )

    def follow(self, sample: Batch) -> None:
        """Give the jitter the size that it would have beside standardised targets, where that matters."""
        strategy, outer = self._strategy, self._mll.model.variational_strategy
        if strategy is None or not isinstance(self._mll.likelihood, ADDITIVE_NOISE):
            return
        targets, prior = target_rows(self._mll, sample), prior_variance(strategy)
        if targets is None or prior is None:
            return
        variance = spread_of(targets).square()
        default = settings.variational_cholesky_jitter.value(strategy.inducing_points.dtype)
        if isinstance(outer, LMCVariationalStrategy):
            # It fixed its own jitter when it was built, perhaps in another dtype.
            if outer.jitter_val in (1e-4, 1e-6) and outer.jitter_val > NEGLIGIBLE_SHARE * (least := variance.min()):
                self._set(outer, default * least)
            variance = prior
        if own_jitter(strategy) is not None or variance.shape != prior.shape[prior.dim() - variance.dim() :]:
            return
        rounding = rounding_of(strategy)
        # A prior that is far below the targets' variance has no parameter with which to grow.
        signal = torch.where(prior > variance / 100, torch.maximum(variance, prior / 10), prior)
        jitter = torch.where(signal > max(4, default / rounding / 2), default * signal, default)
        lowered = torch.maximum(default * variance, rounding * prior).clamp_max(default)
        jitter = torch.where(default > NEGLIGIBLE_SHARE * variance, lowered, jitter)
        if bool((jitter != default).any()):
            self._set(strategy, jitter.max() if jitter.max() < 10 * jitter.min() else jitter.unsqueeze(-1))

    def try_default(self) -> None:
        """Go back to GPyTorch's jitter after the fit, if the model can do without its own."""
        if self._paths.get(self._strategy) in self._values:
            self._objective.with_backoff(self._return_to_default)

    def _set(self, strategy: VariationalStrategyBase, jitter: Tensor) -> None:
        """Set a jitter, rounded to one digit.

        GPyTorch makes a tensor of it, so nested lists give each latent function its own.
        """
        rounded = jitter.clone().apply_(lambda value: float(f"{value:.0e}")).tolist()
        strategy.jitter_val = self._values[self._paths[strategy]] = rounded

    @torch.no_grad()
    def _return_to_default(self) -> None:
        """Drop a raised jitter that is no longer needed, and rewrite q(u) so that it predicts as before.

        With L and L₀ the factors under the two jitters and T = L₀ᵀ L⁻ᵀ, the whitened mean m becomes T m, and the
        covariance S becomes I − T (I − S) Tᵀ.
        """
        strategy, q = self._strategy, q_of(self._strategy)
        points = strategy.inducing_points
        default = settings.variational_cholesky_jitter.value(points.dtype)
        plain = type(strategy) is VariationalStrategy and type(q) is CholeskyVariationalDistribution
        if not (plain and points.device.type != "mps" and all(p.requires_grad for p in q.parameters())):
            return
        jitter = jitter_of(strategy)
        covariance = strategy.model.forward(points).lazy_covariance_matrix.to_dense().double()
        identity = torch.eye(points.size(-2), dtype=torch.float64, device=points.device)
        margin = rounding_of(strategy) * covariance.diagonal(dim1=-1, dim2=-2).mean(-1)[..., None, None]
        unsafe = torch.linalg.cholesky_ex(covariance + (default - margin) * identity).info.any()
        if self._objective.ranks.sum(int(unsafe | (jitter < default).any())):
            return
        factor = psd_safe_cholesky(covariance + jitter.unsqueeze(-1) * identity)
        change = torch.linalg.solve_triangular(
            factor, psd_safe_cholesky(covariance + default * identity), upper=False
        ).mT
        del covariance, factor
        root = change @ q.chol_variational_covar.double().tril()
        root = psd_safe_cholesky(identity - change @ change.mT + root @ root.mT)
        q.variational_mean.copy_((change @ q.variational_mean.double().unsqueeze(-1)).squeeze(-1))
        q.chol_variational_covar.copy_(root)
        strategy.jitter_val = None
        del self._values[self._paths[strategy]]
