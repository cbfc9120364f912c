"""Finding the module that predicts, from its MLL."""

from typing import Any

import torch
from gpytorch.mlls import MarginalLogLikelihood

from safefit._gp.upstream.wrappers import is_botorch_wrapper, wrapper_for_prediction


def predictor_of(mll: MarginalLogLikelihood) -> Any:
    """Find the module that takes raw inputs: the MLL's model, or the wrapper that it was fitted through."""
    if hasattr(mll, "mlls") and not hasattr(mll.model, "posterior"):
        members = zip(mll.mlls, mll.model.models, strict=True)
        wrapped = [predictor_of(part) if member is part.model else member for part, member in members]
        return (
            mll.model
            if wrapped == list(mll.model.models)
            else PlainList(wrapped, [part.likelihood for part in mll.mlls])
        )
    wrapper = wrapper_for_prediction(mll)
    if wrapper is not None and is_botorch_wrapper(wrapper):
        like = next(mll.model.parameters())
        for transform in wrapper.children():  # `mll.to` does not reach these.
            if transform is not mll.model and transform is not wrapper.likelihood:
                transform.to(like)
    return mll.model if wrapper is None else wrapper


class PlainList(torch.nn.Module):
    """The members of a plain list of GPs, each inside its wrapper."""

    def __init__(self, models: list[torch.nn.Module], likelihoods: list[torch.nn.Module]) -> None:
        super().__init__()
        self.models, self.likelihoods = torch.nn.ModuleList(models), torch.nn.ModuleList(likelihoods)
