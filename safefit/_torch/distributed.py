"""The ranks of a `process_group`, kept in step.

Before each collective, all ranks reduce a short header. A rank that fails, runs out of memory or stops sends a header
that says so, and since a header is always the next thing that the others wait for, they hear of it and never hang.
"""

import contextlib
import datetime
import enum
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from safefit._core.backoff import is_out_of_memory
from safefit._torch.state import restore, snapshot

T = TypeVar("T")

_MESSAGE_BYTES = 400
# In the errors of gloo and NCCL. Any other error of a collective is this rank's own, such as a fault of its device.
_LOST_CONNECTION = ("connection", "peer", "timed out", "timeout", "broken pipe", "remote process", "was aborted")
# How long a rank that has failed waits to tell the others. If it gives up and exits, they lose their connection.
_PATIENCE = datetime.timedelta(seconds=30)


class _News(enum.IntEnum):
    """When ranks have different news, the highest counts."""

    NONE = 0
    OUT_OF_MEMORY = 1
    NAN = 2
    NOT_PSD = 3
    STOPPED = 4
    FAILED = 5


class RankStopped(Exception):
    """Another rank has ended its optimisation."""

    def __init__(self, rank: int) -> None:
        self.rank = rank


class Ranks:
    """The collectives of one fit. With no group, or once it has broken up, there is one rank and every call is free.

    Args:
        device: Where the model is.
        recoverable: The errors for a NaN and for a matrix that is not positive definite.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | None = None,
        recoverable: Sequence[type[Exception]] = (),
    ) -> None:
        self.rank, self.size, self.is_main = 0, 1, True
        kinds: list[type[Exception]] = [MemoryError, *recoverable]
        self._recoverable = dict(zip((_News.OUT_OF_MEMORY, _News.NAN, _News.NOT_PSD), kinds, strict=False))
        if group is None:
            return
        if not (dist.is_available() and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group={group!r} is not a group that this process belongs to. Start the script with torchrun, "
                "call torch.distributed.init_process_group(), and pass torch.distributed.group.WORLD."
            )
        backend = str(dist.get_backend_config(group))
        by_nccl = device is not None and device.type == "cuda" and "nccl" in backend
        if not by_nccl and "cpu" not in backend:
            raise ValueError("This group cannot reach the model's device. Use gloo for CPUs, and nccl for CUDA.")
        self._group, self._wire = group, device if by_nccl else torch.device("cpu")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.is_main = self.rank == 0
        self._owes_payload = False

    def shard_of(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_reduce_(self, *tensors: Tensor) -> None:
        if self.size == 1:
            return
        staged = [tensor.to(self._wire).contiguous() for tensor in tensors]
        with self._payload(sum(tensor.nbytes for tensor in staged)):
            for tensor in staged:
                dist.all_reduce(tensor, group=self._group)
        for tensor, total in zip(tensors, staged, strict=True):
            if total is not tensor:
                tensor.copy_(total)

    def sum(self, count: int) -> int:
        if self.size == 1:
            return count
        self.all_reduce_(counts := torch.tensor([count], device="cpu"))
        return int(counts)

    def average(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Return the mean loss over the ranks, and replace the gradients by their means."""
        if self.size == 1:
            return loss
        wanted = [parameter for parameter in parameters if parameter.requires_grad]
        used = loss.new_tensor([float(parameter.grad is not None) for parameter in wanted])
        parts = [loss, used, *(torch.zeros_like(p) if p.grad is None else p.grad for p in wanted)]
        self.all_reduce_(flat := torch.cat([part.reshape(-1) for part in parts]))
        mean, used, *gradients = flat.div_(self.size).split([part.numel() for part in parts])
        for parameter, gradient, is_used in zip(wanted, gradients, used.tolist(), strict=True):
            parameter.grad = gradient.view(parameter.shape).to(parameter.dtype) if is_used else None
        return mean.view(loss.shape).clone()

    def all_gather(self, item: T) -> list[T]:
        items = [item] * self.size
        if self.size > 1:
            with self._payload(-1):
                dist.all_gather_object(items, item, self._group)
        return items

    def broadcast(self, item: T, source: int = 0) -> T:
        items = [item]
        if self.size > 1:
            with self._payload(-2):
                dist.broadcast_object_list(items, dist.get_global_rank(self._group, source), self._group, self._wire)
        return items[0]

    def broadcast_state(self, module: torch.nn.Module, source: int = 0) -> None:
        """Give every rank the parameters and buffers that `module` has on one."""
        if self.size > 1:
            restore(module, self.broadcast(snapshot(module, copy=False), source))

    def barrier(self) -> None:
        """Wait for the others, and hear any news of theirs."""
        if self.size > 1:
            self._exchange(_News.NONE)

    def stop(self) -> tuple[int, bool]:
        """Say that this rank has ended its optimisation. Returns the first rank that has, and whether all have."""
        if self.size == 1 or not dist.is_initialized():
            self.disband()
            return 0, True
        return self._exchange(_News.STOPPED)

    def disband(self) -> None:
        self.rank, self.size = 0, 1

    @contextlib.contextmanager
    def recovering_together(self) -> Iterator[None]:
        """Raise on every rank an error inside that a fit can recover from, so that all do the same about it."""
        try:
            yield
        except Exception as error:
            news = next((news for news, kind in self._recoverable.items() if isinstance(error, kind)), None)
            news = _News.OUT_OF_MEMORY if is_out_of_memory(error) else None if isinstance(error, MemoryError) else news
            if self.size > 1 and news is not None and not hasattr(error, "from_rank"):
                self._exchange(news)
            raise
        self.barrier()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        if self.size > 1 and not self._owes_payload and not isinstance(error, GeneratorExit):
            with contextlib.suppress(RuntimeError, ValueError):
                sent = self._header(_News.FAILED, 0), self._messages(f"{type(error).__name__}: {error}")
                reductions = zip(sent, (dist.ReduceOp.MAX, dist.ReduceOp.SUM), strict=True)
                for work in [dist.all_reduce(tensor, how, self._group, async_op=True) for tensor, how in reductions]:
                    work.wait(_PATIENCE)
        self.disband()

    @contextlib.contextmanager
    def _payload(self, size: int) -> Iterator[None]:
        self._exchange(_News.NONE, size)
        with self._connected():
            yield

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        self._owes_payload = True  # A header sent after an interruption here would meet the others' payload.
        try:
            yield
        except RuntimeError as error:
            self.disband()
            if not any(sign in str(error).lower() for sign in _LOST_CONNECTION):
                raise
            raise RuntimeError("Another rank has died or does not answer. Its log will say why.") from error
        self._owes_payload = False

    def _exchange(self, own: _News, size: int = 0) -> tuple[int, bool]:
        header = self._header(own, size)
        with self._connected():
            dist.all_reduce(header, dist.ReduceOp.MAX, self._group)
        ranked, largest, negated_smallest, negated_lowest_news = header.tolist()
        news, rank = _News(ranked // self.size), self.size - 1 - ranked % self.size
        if news is _News.FAILED:
            with self._connected():
                dist.all_reduce(messages := self._messages(""), group=self._group)
            self.disband()
            text = bytes(messages[rank].tolist()).rstrip(b"\0").decode(errors="ignore")
            raise RuntimeError(f"Rank {rank} failed, so the fit has ended on every rank. Its error was {text}")
        if news > own:
            raise RankStopped(rank) if news is _News.STOPPED else _as_on(rank, news, self._recoverable[news])
        if news is _News.NONE and largest != -negated_smallest:
            self.disband()
            raise RuntimeError("The ranks are out of step. Give all the same model, arguments and kind of processor.")
        return rank, -negated_lowest_news == news

    def _header(self, news: _News, size: int) -> Tensor:
        return torch.tensor([news * self.size + self.size - 1 - self.rank, size, -size, -news], device=self._wire)

    def _messages(self, own: str) -> Tensor:
        messages, text = (
            torch.zeros(self.size, _MESSAGE_BYTES, dtype=torch.uint8, device="cpu"),
            own.encode()[:_MESSAGE_BYTES],
        )
        messages[self.rank, : len(text)] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
        return messages.to(self._wire)


SINGLE_RANK = Ranks()


def _as_on(rank: int, news: _News, kind: type[Exception]) -> Exception:
    error: Any = kind(f"It happened on rank {rank}: {news.name.lower().replace('_', ' ')}.")
    error.from_rank = rank
    return error
