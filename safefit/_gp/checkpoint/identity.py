"""What makes a GP the same model on the same data, whatever its parameters are now."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.priors import Prior
from torch import Tensor
from torch.nn import Module, Parameter

from safefit._core.checkpoint.identity import Identity, described
from safefit._gp.loaders.reader import held_tensors
from safefit._gp.upstream.models import stored_noise, training_tensors
from safefit._gp.upstream.private import raw_train_inputs
from safefit._gp.upstream.view import ModelView

_CONFIGURED = (Kernel, Mean, Likelihood, MarginalLogLikelihood, Prior)
_CHUNK = 2**15
_ROUNDING = {torch.float32: 1e-6, torch.float64: 1e-11}


def identity_of(view: ModelView, with_transforms: bool, with_data: bool) -> Identity:
    """Describe the model, and the data that it holds if asked. The labels are a stored format: never reword one.

    Args:
        with_transforms: Whether the fit goes through BoTorch's wrappers. Held data has been through them already.
    """
    wrappers = [part.wrapper for part in view.parts if with_transforms and part.wrapper is not part.network]
    transforms = [
        (f"{index or ''}{name}", module)
        for index, wrapper in enumerate(filter(None, wrappers))
        for name, module in wrapper.named_modules()
        if "_transform" in name
    ]
    modules = [*view.mll.named_modules(), *(view.network.named_modules(prefix="owner") if view.network else ())]
    model: dict[str, object] = {
        "modules": [f"{name or 'mll'} is {type(module).__name__}" for name, module in modules],
        "parameters": [
            f"{name} of shape {list(p.shape)}{'' if p.requires_grad else ', frozen'}"
            for name, p in view.parameters().items()
        ],
        "transforms": [f"{name} is {type(module).__name__}" for name, module in transforms],
    }
    data: dict[str, object] = {"uses a loader": with_transforms}
    for name, module in [*modules, *transforms]:
        model |= {f"{name}.{key}".lstrip("."): described(value) for key, value in _settings_of(module).items()}
        model |= {f"{name}.{key}": fingerprint(tensor) for key, tensor in _given_to(module).items()}
        data |= {f"{name}.{key}": fingerprint(t) for key, t in (_data_in(module) if with_data else {}).items()}
    return {"model": model, "data": data}


def floors_of(view: ModelView) -> dict[str, object]:
    """Describe the constraints' lower bounds as they are now. A fit to raw data may have lowered some."""
    constraints = ((name, each) for name, each in view.mll.named_modules() if isinstance(each, Interval))
    return {f"{name}.lower_bound": fingerprint(each.lower_bound.float()) for name, each in constraints}


def loader_identity(loader: Iterable[object] | None) -> dict[str, object]:
    """Describe a loader's data, as far as that can be done without reading it."""
    if loader is None:
        return {}
    held = {f"the loader's {name}": fingerprint(*tensors) for name, tensors in held_tensors(loader).items()}
    return {"batch_size": getattr(loader, "batch_size", None)} | held


def statistics_of(view: ModelView) -> dict[str, object]:
    """Describe what the transforms of BoTorch's wrappers have learned."""
    return {
        f"{index or ''}{name}": fingerprint(tensor)
        for index, wrapper in enumerate(filter(None, (part.wrapper for part in view.parts)))
        for name, tensor in wrapper.named_buffers()
        if name.startswith(("input_", "outcome_"))
    }


def fingerprint(*tensors: Tensor) -> dict[str, Any]:
    """Project the values to a few numbers, and say how far rounding may move those.

    A checksum would not do: on another processor, standardised data differs in its last bits. The values go
    through asinh, so that the rounding of a column of large ones does not hide a change in the rest.
    """
    total, squares, position = 0j, 0.0, 0
    for tensor in tensors:
        rows = torch.atleast_1d(tensor.detach())
        for part in rows.split(max(1, _CHUNK * len(rows) // max(1, rows.numel()))):
            values = np.nan_to_num(part.cpu().double().numpy().ravel(), nan=0.37, posinf=0.61, neginf=-0.61)
            squares += float(np.square(values.clip(-1, 1)).sum()) * _ROUNDING.get(tensor.dtype, 0) ** 2
            values = np.arcsinh(values)
            places = np.arange(position + 1, (position := position + len(values)) + 1, dtype=np.uint64)
            angles = (places * places * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) * (2 * math.pi / 2**24)
            total += complex((values * np.cos(angles)).sum(), (values * np.sin(angles)).sum())
    return {"near": [total.real, total.imag, float(position)], "within": math.sqrt(squares) + 1e-12 * abs(total)}


def _settings_of(module: Module) -> dict[str, Any]:
    """Read the plain attributes of the libraries' own classes. A user's may count its calls in an attribute."""
    if not (isinstance(module, _CONFIGURED) and type(module).__module__.startswith(("gpytorch.", "botorch."))):
        return {}
    return {name: value for name, value in vars(module).items() if name[0] != "_" and type(value) in (int, float, str)}


def _given_to(module: Module) -> dict[str, Tensor]:
    """List the tensors that the user chose, and that no fit changes. Inducing points are often drawn at random."""
    parameters = module.named_parameters(recurse=False)
    given: dict[str, Tensor] = {name: p for name, p in parameters if not p.requires_grad and name != "inducing_points"}
    all_are_given = isinstance(module, Prior | Interval) or getattr(module, "learn_coefficients", None) is False
    for name, value in (vars(module) | module._buffers).items():
        if isinstance(value, Tensor) and (all_are_given or name in ("active_dims", "indices")):
            given[name] = value
    # A model that a fit has converted to float64 is still the same one.
    return {name: tensor.detach().float() for name, tensor in given.items()}


def _data_in(module: Module) -> dict[str, Tensor]:
    held = training_tensors(module)
    if (raw := raw_train_inputs(module)) is not None:
        held[0] = raw
    data = {f"train_inputs[{index}]": tensor for index, tensor in enumerate(held[:-1])}
    data |= {"train_targets": held[-1]} if held else {}
    data |= {"noise": noise} if (noise := stored_noise(module)) is not None else {}
    data |= {name: module.get_buffer(name) for name in ("means", "stdvs") if "stdvs" in module._buffers}
    return {name: t for name, t in data.items() if not isinstance(t, Parameter) and not isinstance(t._base, Parameter)}
