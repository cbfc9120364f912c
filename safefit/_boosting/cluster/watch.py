"""Waiting for work on a cluster without hanging when a worker is lost."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import distributed

T = TypeVar("T")

_POLL_SECONDS = 0.2
_SECONDS_TO_NOTICE = 2.0


def active_client() -> Any:
    try:
        client = distributed.get_client()
    except ValueError:
        raise RuntimeError(
            "Training on Dask collections needs a running client. Start one first: `from dask.distributed import "
            "Client; client = Client()` for this machine, or Client('scheduler-host:8786') for a cluster."
        ) from None
    if client.asynchronous:
        raise RuntimeError("safefit's fit blocks until it is done. Create the client without asynchronous=True.")
    return client


def computed(client: Any, sets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same collections, on the workers. XGBoost would compute each apart, and hide a partition's error."""
    present = [{name: item for name, item in rows.items() if item is not None} for rows in sets]
    flat = client.persist([item for rows in present for item in rows.values()])
    distributed.wait(futures := distributed.futures_of(flat))
    for future in futures:
        if future.status != "finished":
            future.result()
    remaining = iter(flat)
    return [{name: next(remaining) for name in rows} for rows in present]


class Watch:
    """Runs coroutines on the client's loop, and cancels them if one of `workers` leaves the cluster."""

    def __init__(self, client: Any, workers: Iterable[str]) -> None:
        self._client, self.workers = client, sorted(workers)

    def wait(self, start: Callable[[], Awaitable[T]], meanwhile: Callable[[], object] = bool) -> T:
        async def work() -> T:
            return await start()

        future = asyncio.run_coroutine_threadsafe(work(), self._client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self._require_workers()
                meanwhile()
            if isinstance(future.exception(), Exception) and _may_be_a_loss(future.exception()):
                # The survivors often fail before the scheduler has noticed.
                for _ in range(round(_SECONDS_TO_NOTICE / _POLL_SECONDS)):
                    self._require_workers(future.exception())
                    self._client.sync(asyncio.sleep, _POLL_SECONDS)
            return future.result()
        finally:
            future.cancel()

    def on_each(self, function: Callable[..., T], *args: Any) -> dict[str, T]:
        """Beside whatever tasks the workers are running."""
        return self.wait(lambda: self._client.run(function, *args, workers=self.workers))

    def survivors(self) -> "Watch":
        return Watch(self._client, set(self.workers) & set(self._client.nthreads()))

    def _require_workers(self, cause: BaseException | None = None) -> None:
        if lost := sorted(set(self.workers) - set(self._client.nthreads())):
            raise RuntimeError(
                f"The Dask worker {lost[0]} was lost during the fit, which XGBoost cannot go on without. If it ran "
                "out of memory, lower memory_limit or add workers. Then call fit again: with checkpoint=, it resumes."
            ) from cause


def _may_be_a_loss(error: BaseException | None) -> bool:
    return isinstance(error, OSError | RuntimeError | ValueError | KeyError) or "distributed" in type(error).__module__
