"""The table of kernels that have a closed form. A kernel is known by its exact class, so a subclass never is."""

from collections.abc import Callable

import numpy as np
from gpytorch.kernels import Kernel
from torch.nn import Module

from safefit._gp.optimizers.newton.arrays import algebra, fidelity, levels, radial
from safefit._gp.optimizers.newton.arrays.base import Index, Inputs, Term


def class_of(module: Module) -> str:
    """Name a module as "library.Class", without importing the library. One with a replaced method has no name."""
    kind = type(module)
    is_patched = any(callable(value) and hasattr(kind, name) for name, value in vars(module).items())
    return "" if is_patched else f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def term_of(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
    """Build what a kernel's `forward` computes on these columns.

    Raises:
        NotImplementedError: If it, or a part of it, has no closed form.
    """
    if (build := _TERMS.get(class_of(kernel))) is None or ".keops." in type(kernel).__module__:
        raise NotImplementedError(f"{type(kernel).__name__} has no closed form")
    return build(kernel, inputs, columns)


def kronecker_of(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
    """Build a `MultitaskKernel`, on rows whose last column is their task."""
    of_data = term_of(kernel.data_covar_module, inputs, columns[:-1])
    return algebra.Product(inputs, [of_data, term_of(kernel.task_covar_module, inputs, columns[-1:])])


def active_columns(kernel: Kernel, columns: Index) -> Index:
    """Select the columns that a call of the kernel passes to its `forward`."""
    return columns if (active := kernel.active_dims) is None else columns[active.reshape(-1).tolist()]


def _called(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
    return term_of(kernel, inputs, active_columns(kernel, columns))


def _scaled(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
    return algebra.Scaled(kernel, inputs, term_of(kernel.base_kernel, inputs, columns))


def _combined(kind: type[algebra.Sum]) -> Callable[[Kernel, Inputs, Index], Term]:
    def build(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
        terms = [_called(part, inputs, columns) for part in kernel.kernels]
        return terms[0] if len(terms) == 1 else kind(inputs, terms)

    return build


def _linear_truncated(kernel: Kernel, inputs: Inputs, columns: Index) -> Term:
    others = columns[np.array([index for index in range(len(columns)) if index not in kernel.fidelity_dims], int)]
    bias = fidelity.Bias(kernel, inputs, columns[list(kernel.fidelity_dims)])
    biased = algebra.Product(inputs, [bias, _called(kernel.covar_module_biased, inputs, others)])
    return algebra.Sum(inputs, [_called(kernel.covar_module_unbiased, inputs, others), biased])


_TERMS: dict[str, Callable[[Kernel, Inputs, Index], Term]] = {
    "gpytorch.RBFKernel": radial.RBF,
    "gpytorch.MaternKernel": radial.Matern,
    "gpytorch.RQKernel": radial.RationalQuadratic,
    "gpytorch.PeriodicKernel": radial.Periodic,
    "gpytorch.ScaleKernel": _scaled,
    "gpytorch.AdditiveKernel": _combined(algebra.Sum),
    "gpytorch.ProductKernel": _combined(algebra.Product),
    "gpytorch.ConstantKernel": algebra.Constant,
    "gpytorch.LinearKernel": algebra.Linear,
    "gpytorch.PolynomialKernel": algebra.Polynomial,
    "gpytorch.IndexKernel": levels.Tasks,
    "botorch.PositiveIndexKernel": levels.Tasks,
    "botorch.CategoricalKernel": levels.Categorical,
    "botorch.LinearTruncatedFidelityKernel": _linear_truncated,
    "botorch.DownsamplingKernel": fidelity.Downsampling,
    "botorch.ExponentialDecayKernel": fidelity.ExponentialDecay,
}
