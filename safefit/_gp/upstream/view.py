"""What kind of model an MLL holds, found once a call."""

from collections.abc import Sequence

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.nn import Module, ModuleDict

from safefit._gp.upstream import fitting
from safefit._gp.upstream.models import device_of, dtype_of
from safefit._gp.upstream.private import ApproximateMLL
from safefit._gp.upstream.wrappers import is_botorch_wrapper, wrapper_for_fit, wraps

# Checkpoints store these: the name of an MLL that is no member of a list, and the prefixes of its tensors' names.
_MLL, _WRAPPER = "mll", "owner"


class ModelView:
    """The facts about an MLL that a fit branches on. `view_of` makes one.

    Attributes:
        name: Its path in the MLL that the user passed.
        members: The views of the MLLs that it sums, if it is a list.
        wrapper: The module around a variational GP, if there is one.
        network: The wrapper, if it is called on the batches and trained. BoTorch's only lends its transforms.
        custom_fit: The model's own fitting routine, if it has one.
    """

    def __init__(
        self,
        mll: MarginalLogLikelihood,
        wrapper: Module | None = None,
        name: str = _MLL,
        members: Sequence["ModelView"] = (),
    ) -> None:
        self.mll, self.model, self.name, self.members = mll, mll.model, name, tuple(members)
        self.wrapper, self.network = wrapper, None if is_botorch_wrapper(wrapper) else wrapper
        self.device = device_of(mll)
        self.is_botorch = any(kind.__module__.startswith("botorch.") for kind in type(mll.model).__mro__)
        self.is_variational = isinstance(mll, ApproximateMLL)
        self.custom_fit, self.has_custom_loss = fitting.custom_fit_of(mll), fitting.has_custom_loss(mll)

    @property
    def parts(self) -> list["ModelView"]:
        """The single GPs in it: those of a list, or else itself."""
        return [part for member in self.members for part in member.parts] or [self]

    @property
    def dtype(self) -> torch.dtype:
        """The precision that it computes in now. An upcast changes it."""
        return dtype_of(self.mll)

    @property
    def can_upcast(self) -> bool:
        return self.dtype == torch.float32 and self.device.type != "mps"

    def modules(self, with_transforms: bool = False) -> ModuleDict:
        """Gather the MLL and its networks in one module, and BoTorch's wrappers too if asked."""
        wrappers = [part.wrapper if with_transforms else part.network for part in self.parts]
        named = {f"{_WRAPPER}{index or ''}": each for index, each in enumerate(wrappers) if each is not None}
        return ModuleDict({_MLL: self.mll} | named)

    def parameters(self) -> dict[str, Tensor]:
        """Name the MLL's parameters, and then those that only its network has."""
        named: dict[str, Tensor] = dict(self.mll.named_parameters())
        known, others = set(map(id, named.values())), self.network.named_parameters() if self.network else ()
        return named | {"wrapper." * (name in named) + name: p for name, p in others if id(p) not in known}

    def trainable(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.parameters().items() if parameter.requires_grad}

    def bounds(self) -> dict[str, tuple[Tensor, Tensor]]:
        """List the constraints that have no transform, BoTorch's defaults among them. Optimisers must enforce them."""
        return {
            name: (constraint.lower_bound.to(parameter), constraint.upper_bound.to(parameter))
            for name, parameter, constraint in self.mll.named_parameters_and_constraints()
            if constraint is not None and not constraint.enforced
        }


def view_of(mll: MarginalLogLikelihood, model: Module | None = None, name: str = _MLL) -> ModelView:
    """Look an MLL over, and find the wrapper of each variational GP in it.

    Args:
        model: The user's `model=`.

    Raises:
        TypeError: If `mll` is not an MLL, or `model` not a Module.
        ValueError: If `model` does not wrap one variational GP.
    """
    if not isinstance(mll, MarginalLogLikelihood):
        raise TypeError(
            f"Expected a marginal log likelihood, not a {type(mll).__name__}. Wrap the model first, as in "
            "ExactMarginalLogLikelihood(model.likelihood, model) or VariationalELBO(likelihood, model, num_data)."
        )
    if model is not None and not wraps(model, mll.model):
        raise (ValueError if isinstance(model, Module) else TypeError)(
            f"model= must be a torch Module that has mll.model among its submodules, and this {type(model).__name__} "
            "is not. Build the MLL on the GP inside it, as in VariationalELBO(likelihood, model.gp_layer, num_data)."
        )
    if not hasattr(mll, "mlls"):
        return ModelView(mll, wrapper_for_fit(mll, model), name)
    if model is not None and model is not mll.model:
        raise ValueError("model= is for the wrapper of one GP. For a list, put the network in each member's __call__.")
    members = []
    for index, (part, member) in enumerate(zip(mll.mlls, mll.model.models, strict=True)):
        # A list's own members are the wrappers, where its MLLs were built on the GPs inside them.
        is_given = model is not None or (member is not part.model and wraps(member, part.model))
        members.append(view_of(part, member if is_given else None, f"{name}.mlls.{index}".removeprefix(f"{_MLL}.")))
    return ModelView(mll, None, name, members)
