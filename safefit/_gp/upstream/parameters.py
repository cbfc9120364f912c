"""Private names of torch, GPyTorch and BoTorch that tell what a module's parameters mean."""

from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor
from torch.nn import Module


def own_parameters(module: Module) -> dict[str, Tensor]:
    """Name the parameters of the module itself, in a tenth of the time that `named_parameters` takes."""
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def own_constraint(module: Module, name: str) -> Interval | None:
    """Return the constraint on one of the module's own parameters. One that was assigned later replaces the first."""
    key = f"{name}_constraint"
    return module._modules.get(key) if key in vars(module).get("_constraints", ()) else None


def prior_transform(prior: Prior) -> object:
    """Return the function that a prior applies to a value first, or None."""
    return prior._transform


def before_warping(warp: Module, inputs: Tensor) -> tuple[Tensor, float]:
    """Normalise inputs as BoTorch's `Warp` does, and return how far it then keeps them from 0 and 1."""
    return warp._normalize(inputs), warp._eps  # type: ignore[operator, return-value]
