"""What the parts of a kernel are given, and how their sum or product is brought to a variance."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from gpytorch import kernels
from gpytorch.models import ApproximateGP
from torch import Tensor

from safefit._gp.variational.defaults import Defaults, pooled
from safefit._gp.variational.latents import on_host

_VARIANCES = ("raw_outputscale", "raw_variance", "raw_constant")


def kernel_inputs(model: ApproximateGP, parts: Iterable[Tensor]) -> dict[kernels.Kernel, Tensor]:
    """Record the columns that reach each kernel, after `active_dims` and whatever `forward` does to them."""
    seen: dict[kernels.Kernel, list[Tensor]] = defaultdict(list)
    latest: dict[kernels.Kernel, Tensor] = {}

    def recording(
        kernel: kernels.Kernel, forward: Callable[..., object], x1: Tensor, *args: object, **kwargs: object
    ) -> object:
        latest[kernel] = x1
        return forward(x1, *args, **kwargs)

    # Hooks would not do: a ScaleKernel calls its base kernel's `forward` directly.
    watched = [part for part in model.modules() if isinstance(part, kernels.Kernel) and "forward" not in vars(part)]
    rows = 0
    with contextlib.ExitStack() as undo:
        for kernel in watched:
            vars(kernel)["forward"] = functools.partial(recording, kernel, kernel.forward)
            undo.callback(vars(kernel).pop, "forward")
        for x in parts:
            model.forward(x).lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)
            rows += x.size(-2)
            for kernel in list(latest):
                seen[kernel].append(latest.pop(kernel))
    return {kernel: torch.cat(each, -2) for kernel, each in seen.items() if sum(x.size(-2) for x in each) == rows}


class SignalVariance:
    """The default variances among the kernels that were given `inputs`."""

    def __init__(self, inputs: dict[kernels.Kernel, Tensor], defaults: Defaults) -> None:
        self._inputs = {kernel: x[..., :64, :].clone() for kernel, x in inputs.items()}
        self._defaults = defaults
        inner = {part for kernel in inputs for part in kernel.modules() if part is not kernel}
        self._roots = [kernel for kernel in inputs if kernel not in inner]

    def set(self, variance: Tensor) -> None:
        """Give the model's prior this variance for each latent function, as far as its defaults allow."""
        for kernel in self._roots:
            self._set(kernel, variance / len(self._roots))

    def _set(self, kernel: kernels.Kernel, variance: Tensor) -> None:
        one = torch.ones_like(variance)
        if isinstance(kernel, kernels.AdditiveKernel):
            for term in kernel.kernels:
                self._set(term, variance / len(kernel.kernels))
        elif isinstance(kernel, kernels.ProductKernel):
            carrier = next(filter(self._can_scale, kernel.kernels), None)
            for factor in kernel.kernels:
                self._set(factor, variance if factor is carrier else one)
        elif kernel in self._inputs:
            if isinstance(kernel, kernels.ScaleKernel):
                self._set(kernel.base_kernel, one)
            if (name := self._variance_of(kernel)) is not None:
                x, value = self._inputs[kernel], on_host(getattr(kernel, name.removeprefix("raw_")))
                now = on_host(kernel.forward(x, x, diag=True)).mean(-1)
                factor = pooled((variance / now).log(), kernel.batch_shape).exp()
                factor = factor.reshape(factor.shape + (1,) * (value.dim() - factor.dim()))
                self._defaults.replace(kernel, name, value * (factor if factor.dim() == value.dim() else factor.mean()))

    def _variance_of(self, kernel: kernels.Kernel) -> str | None:
        known = isinstance(kernel, kernels.ScaleKernel | kernels.LinearKernel | kernels.ConstantKernel)
        return next((name for name in _VARIANCES if known and self._defaults.has(kernel, name)), None)

    def _can_scale(self, kernel: kernels.Kernel) -> bool:
        return any(map(self._variance_of, kernel.modules()))
