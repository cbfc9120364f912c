"""Waiting for work on a cluster without hanging when a worker is lost."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import distributed

from safefit._boosting.upstream import IS_XGBOOST_3, Keywords

T = TypeVar("T")

_POLL_SECONDS = 0.2
_SECONDS_TO_NOTICE = 2.0


def active_client() -> distributed.Client:
    if not IS_XGBOOST_3:
        raise ImportError("Training on Dask needs XGBoost 3.0 or later. Run: pip install --upgrade xgboost")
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


def persisted(client: distributed.Client, sets: list[Keywords]) -> list[Keywords]:
    """Compute all collections on the workers at once. XGBoost would compute each apart, and hide their errors."""
    flat = client.persist([item for rows in sets for item in rows.values()])
    distributed.wait(futures := distributed.futures_of(flat))
    client.gather([future for future in futures if future.status != "finished"])  # Raises what they failed with.
    remaining = iter(flat)
    return [{name: next(remaining) for name in rows} for rows in sets]


class Workers:
    """The workers of one fit. Whatever is asked of them is cancelled if one of them leaves the cluster."""

    def __init__(self, client: distributed.Client, addresses: Iterable[str]) -> None:
        self.client, self.addresses = client, sorted(addresses)

    def wait(self, start: Callable[[], Awaitable[T]], meanwhile: Callable[[], object] = bool) -> T:
        """Run a coroutine on the client's loop, and call `meanwhile` a few times a second until it ends."""

        async def work() -> T:
            return await start()

        future = asyncio.run_coroutine_threadsafe(work(), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self._require_all()
                meanwhile()
            if _may_be_a_loss(future.exception()):
                # The survivors often fail before the scheduler has noticed.
                for _ in range(round(_SECONDS_TO_NOTICE / _POLL_SECONDS)):
                    self._require_all(future.exception())
                    self.client.sync(asyncio.sleep, _POLL_SECONDS)
            return future.result()
        finally:
            future.cancel()

    def gather(self, futures: object) -> Any:
        """Fetch the results of futures, in the lists and dicts that hold them."""
        return self.wait(lambda: self.client.gather(futures))

    def submit(self, function: Callable[..., T], arguments: Mapping[str, tuple[object, ...]]) -> dict[str, T]:
        """Call a function as a task on each worker, with the arguments under its address."""
        submit = self.client.submit
        return self.gather({at: submit(function, *own, workers=[at], pure=False) for at, own in arguments.items()})

    def run(self, function: Callable[..., T], *args: object) -> list[T]:
        """Call a function on each worker, beside whatever tasks it is running."""
        return list(self.wait(lambda: self.client.run(function, *args, workers=self.addresses)).values())

    def survivors(self) -> "Workers":
        return Workers(self.client, set(self.addresses) & set(self.client.nthreads()))

    def _require_all(self, cause: BaseException | None = None) -> None:
        if lost := sorted(set(self.addresses) - set(self.client.nthreads())):
            raise RuntimeError(
                f"The Dask worker {lost[0]} was lost during the fit, which XGBoost cannot go on without. If it ran "
                "out of memory, lower memory_limit or add workers. Then call fit again: with checkpoint=, it resumes."
            ) from cause


def _may_be_a_loss(error: BaseException | None) -> bool:
    return isinstance(error, OSError | RuntimeError | ValueError | KeyError) or "distributed" in type(error).__module__
