"""What makes a GP the same model on the same data, whatever its parameters are now."""

import math
from collections.abc import Iterable, Sequence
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

from safefit._gp.models import parameters_of, stored_noise, training_tensors
from safefit._gp.reading import held_tensors
from safefit._gp.wrappers import is_botorch_wrapper
from safefit._memory.identity import Identity, described

_CONFIGURED = (Kernel, Mean, Likelihood, MarginalLogLikelihood, Prior)
_CHUNK = 2**15
_ROUNDING = {torch.float32: 1e-6, torch.float64: 1e-11}


def identity_of(mll: Any, owners: Sequence[Module], loader: Iterable[Any] | None) -> Identity:
    networks = [owner for owner in owners if not is_botorch_wrapper(owner)]
    modules = [*mll.named_modules(), *(item for network in networks for item in network.named_modules(prefix="owner"))]
    model: dict[str, Any] = {
        "modules": [f"{name or 'mll'} is {type(module).__name__}" for name, module in modules],
        "parameters": [
            f"{name} of shape {list(p.shape)}{'' if p.requires_grad else ', frozen'}"
            for name, p in parameters_of(mll, *networks).items()
        ],
    }
    data: dict[str, Any] = {"uses a loader": loader is not None}
    transforms = [
        (f"{index or ''}{name}", module)
        for index, owner in enumerate(filter(is_botorch_wrapper, owners))
        for name, module in owner.named_modules()
        if "_transform" in name
    ]
    model["transforms"] = [f"{name} is {type(module).__name__}" for name, module in transforms]
    for name, module in [*modules, *transforms]:
        model |= {f"{name}.{key}".lstrip("."): described(value) for key, value in _settings_of(module).items()}
        model |= {f"{name}.{key}": fingerprint(tensor) for key, tensor in _given_to(module).items()}
        if loader is None:
            data |= {f"{name}.{key}": fingerprint(tensor) for key, tensor in _data_in(module).items()}
    if loader is not None:
        data["batch_size"] = getattr(loader, "batch_size", None)
        data |= {f"the loader's {name}": fingerprint(*held) for name, held in held_tensors(loader).items()}
    return {"model": model, "data": data}


def statistics_of(wrappers: Iterable[Module | None]) -> dict[str, Any]:
    """What the transforms of variational GPs' wrappers have learned."""
    return {
        f"{index or ''}{name}": fingerprint(tensor)
        for index, wrapper in enumerate(filter(None, wrappers))
        for name, tensor in wrapper.named_buffers()
        if name.startswith(("input_", "outcome_"))
    }


def fingerprint(*tensors: Tensor) -> dict[str, Any]:
    """A projection of the values, and how far rounding may move it.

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


def _settings_of(module: Any) -> dict[str, Any]:
    """Only of the libraries' own classes. A user's may count its calls in an attribute."""
    if not (isinstance(module, _CONFIGURED) and type(module).__module__.startswith(("gpytorch.", "botorch."))):
        return {}
    return {name: value for name, value in vars(module).items() if name[0] != "_" and type(value) in (int, float, str)}


def _given_to(module: Any) -> dict[str, Tensor]:
    """The tensors that the user chose, and that no fit changes. Inducing points are often drawn at random."""
    parameters = module.named_parameters(recurse=False)
    given = {name: p for name, p in parameters if not p.requires_grad and name != "inducing_points"}
    all_are_given = isinstance(module, Prior | Interval) or getattr(module, "learn_coefficients", None) is False
    for name, value in (vars(module) | module._buffers).items():
        if isinstance(value, Tensor) and (all_are_given or name in ("active_dims", "indices")):
            given[name] = value
    # A model that a fit has converted to float64 is still the same one.
    return {name: tensor.detach().float() for name, tensor in given.items()}


def _data_in(module: Any) -> dict[str, Tensor]:
    held = training_tensors(module)
    if getattr(module, "_has_transformed_inputs", False):  # BoTorch swaps them in evaluation mode.
        held[0] = module._original_train_inputs
    data = {f"train_inputs[{index}]": tensor for index, tensor in enumerate(held[:-1])}
    data |= {"train_targets": held[-1]} if held else {}
    data |= {"noise": noise} if (noise := stored_noise(module)) is not None else {}
    data |= {name: module._buffers[name] for name in ("means", "stdvs") if "stdvs" in module._buffers}
    return {name: t for name, t in data.items() if not isinstance(t, Parameter) and not isinstance(t._base, Parameter)}
