"""What the user has asked of GPyTorch's solvers, told apart from the defaults of GPyTorch and of BoTorch."""

import contextlib
import math
from collections.abc import Iterator

from gpytorch import settings

GPYTORCH_CHOLESKY_SIZE = 800
_DEFAULT_CHOLESKY_SIZES = (GPYTORCH_CHOLESKY_SIZE, 4096)
_DEFAULT_TOLERANCE, _DEFAULT_EVAL_TOLERANCE, _DEFAULT_RANK = 1, 0.01, 15
_UNPRECONDITIONED_LANCZOS = 60
# Up to here a Cholesky step costs about as much as GPyTorch's dense CG, and it is exact.
CHOLESKY_IS_AS_FAST = 10_000


def upstream_iterates(size: int) -> bool:
    return settings.fast_computations.log_prob.on() and size > settings.max_cholesky_size.value()


def user_chose_iterative(size: int, has_keops: bool) -> bool:
    switch, largest = settings.fast_computations.log_prob, settings.max_cholesky_size.value()
    size_was_set = largest not in _DEFAULT_CHOLESKY_SIZES
    if has_keops and (switch.is_default() or switch.on()):
        return size > (largest if size_was_set else GPYTORCH_CHOLESKY_SIZE)
    return upstream_iterates(size) and (size_was_set or not switch.is_default() or size > CHOLESKY_IS_AS_FAST)


def training_tolerance() -> float:
    """Return the user's `cg_tolerance`, or else 0.01. GPyTorch's default of 1 accepts no progress at all."""
    tolerance = settings.cg_tolerance.value()
    return 0.01 if tolerance == _DEFAULT_TOLERANCE else tolerance


def prediction_tolerance(default: float) -> float:
    """Return the user's `eval_cg_tolerance`, or else `default`. GPyTorch's own leaves two digits."""
    tolerance = settings.eval_cg_tolerance.value()
    return default if tolerance == _DEFAULT_EVAL_TOLERANCE else tolerance


def preconditioner_rank(size: int) -> int:
    """Return the user's rank, or else the one whose set-up costs about as much as one product by tiles."""
    rank = settings.max_preconditioner_size.value()
    return max(1, min(size, min(512, int(6 * math.sqrt(size))) if rank == _DEFAULT_RANK else rank))


@contextlib.contextmanager
def structure_kept(interpolated: bool) -> Iterator[None]:
    """Bring back GPyTorch's own defaults. With BoTorch's, every structured covariance is made dense."""
    largest = min(settings.max_cholesky_size.value(), GPYTORCH_CHOLESKY_SIZE)
    roots = settings.fast_computations.covar_root_decomposition.on()
    wanted = [settings.fast_computations(roots, log_prob=True, solves=True), settings.max_cholesky_size(largest)]
    if interpolated:
        # Differentiating its preconditioner takes 150 KB a row in two dimensions, and more iterations cost little.
        lanczos = max(settings.max_lanczos_quadrature_iterations.value(), _UNPRECONDITIONED_LANCZOS)
        wanted += [
            settings.max_preconditioner_size(0),
            settings.cg_tolerance(training_tolerance()),
            settings.max_lanczos_quadrature_iterations(min(lanczos, settings.max_cg_iterations.value())),
        ]
    with contextlib.ExitStack() as stack:
        for setting in wanted:
            stack.enter_context(setting)
        yield
