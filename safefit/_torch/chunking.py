"""A function of a batch of independent points, evaluated and differentiated a few points at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def in_chunks(function: Function, size: int) -> Function:
    """Wrap a function that gives one value for each entry of its input's first axis. Only one chunk has a graph."""

    def chunked(points: Tensor) -> Tensor:
        if points.requires_grad and torch.is_grad_enabled():
            return _Chunked.apply(points, function, size)
        return torch.cat([function(part).reshape(len(part)) for part in points.split(size)])

    return chunked


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, function: Function, size: int) -> Tensor:
        values, gradients = [], []
        for part in points.detach().split(size):
            with torch.enable_grad():
                value = function(part := part.detach().requires_grad_())
                gradients += torch.autograd.grad(value.sum(), part)
            values.append(value.detach().reshape(len(part)))
            del value
        ctx.gradient = torch.cat(gradients)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None, None]:
        return weights[0].view(-1, *[1] * (ctx.gradient.dim() - 1)) * ctx.gradient, None, None
