"""The checkpoints of one GP fit."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from safefit._gp.identity import identity_of
from safefit._gp.models import dtype_of
from safefit._memory.checkpoint import Checkpoint, CheckpointPath, Saved
from safefit._memory.pace import Pace
from safefit._tensors.state import plain, random_state, restore, restore_random_state, snapshot

if TYPE_CHECKING:
    from safefit._gp.job import Job

Entry = dict[str, Any]


class Keeper:
    """Saves the model, the random state and the loader's place, beside named entries that the routines track.

    With no path it does nothing. Under a process group, rank 0's path counts, and all make the same calls.

    Args:
        kind: The call that it belongs to.
        settings: What else has to be as it was at the save, for that call to resume.
    """

    def __init__(
        self, job: "Job", kind: str, path: CheckpointPath, every: int | None, settings: Callable[[], Entry] = dict
    ) -> None:
        self._pace = Pace(path, every)
        self._job, self._team, self._is_on = job, job.team, job.team.broadcast(path is not None)
        self._settings = settings
        self._entries: dict[str, Entry | Callable[[], Entry]] = {}
        self._saved: Saved | None = None
        self._file: Checkpoint | None = None
        self._progress: dict[str, Any] = {"steps": 0}
        self._state: dict[str, Any] = {}
        if not self._is_on:
            return
        identity = identity_of(job.mll, job.owners, job.loader)
        identity["model"] |= settings() | {"number of ranks": self._team.size}
        for rank, data in enumerate(self._team.gather(identity["data"])[1:], start=1):
            identity["data"] = identity["data"] | {f"{label} on rank {rank}": value for label, value in data.items()}
        self._knows_the_data = "the loader's tensor 0" in identity["data"]
        if self._team.leads:
            self._file = Checkpoint(path, kind, identity)
            self._saved = self._file.load()
        self._saved = self._team.broadcast(self._saved)
        self._dtype = str(dtype_of(job.mll))
        if self._saved is not None and self._dtype not in (dtypes := self._saved.progress["dtypes"]):
            raise self.refusal(f"it is of another model ({dtypes[0]} against {self._dtype})")
        if self._saved is not None:
            self._progress, self._state = self._saved.progress, self._unpacked(self._saved.payload)
            self._entries, self._saved = self._state["entries"], None

    @property
    def is_on(self) -> bool:
        return self._is_on

    @property
    def saved_steps(self) -> int:
        return int(self._progress["steps"])

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"Cannot resume: {cause}.") if self._file is None else self._file.refusal(cause)

    def resume(self) -> None:
        """Go back to the checkpoint, if there is one. A refusal leaves the model as it was."""
        job, run = self._job, self._job.run
        for batches in job.batches().values():
            batches.reader.keeps_place = self._is_on
        if self._state:
            progress, state, self._state = self._progress, self._state, {}
            own = state["ranks"][self._team.rank]
            self._return_loaders_to(own["loaders"])
            if progress["dtypes"][-1] != self._dtype:
                job.widen(job.mll)
            self._dtype = progress["dtypes"][0]
            restore(job.modules, state["modules"])
            restore_random_state(own["random"], job.device)
            run.steps = run.resumed_at = progress["steps"]
            run.loss = state["loss"]
        self._pace.start(run.steps)

    def recall(self, name: str) -> Entry | None:
        """What the checkpoint held under this name, unless that has been tracked anew since."""
        entry = self._entries.get(name)
        return entry if isinstance(entry, dict) else None

    def forget(self, name: str) -> None:
        self._entries.pop(name, None)

    def track(self, name: str, describe: Callable[[], Entry]) -> None:
        if self._is_on:
            self._entries[name] = describe

    def offer(self) -> None:
        """Called wherever the state is one to resume from."""
        if self._is_on and self._team.total(self._team.leads and self._pace.is_due(self._job.run.steps)):
            self.save()

    def save(self) -> None:
        if not self._is_on:
            return
        job, run = self._job, self._job.run
        with self._pace.saving(run.steps):
            loaders = {name: batches.place() for name, batches in job.batches().items()}
            ranks = self._team.gather({"random": random_state(job.device), "loaders": loaders})
            if self._file is None:
                return
            entries = {name: entry() if callable(entry) else entry for name, entry in self._entries.items()}
            state = {
                "modules": snapshot(job.modules, copy=False),
                "entries": plain(entries),
                "ranks": ranks,
                "loss": run.loss,
            }
            progress = {"steps": run.steps, "dtypes": [self._dtype, str(dtype_of(job.mll))]}
            self._file.identity["model"] |= self._settings()
            self._file.save(progress, lambda file: torch.save(state, file))

    def save_alone(self) -> None:
        """After Ctrl-C. Ranks hear it at different points, so under a process group the last save stands."""
        if not self._job.is_shared:
            self.save()

    def close(self) -> None:
        self._entries, self._state = {}, {}
        # The job holds this, and the cycle would keep a dropped model until the next collection.
        del self._job, self._settings

    def _unpacked(self, payload: bytes) -> dict[str, Any]:
        try:
            return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
        except Exception as error:
            raise self.refusal("it holds something other than tensors and plain values") from error

    def _return_loaders_to(self, places: dict[str, Any]) -> None:
        job = self._job
        before = random_state(job.device)
        results = [batches.return_to(places[name]) for name, batches in job.batches().items()]
        restore_random_state(before, job.device)
        if self._team.total(not self._knows_the_data and not all(same_rows for same_rows, _ in results)):
            raise self.refusal(
                "it is of other data (the loader's first epoch gave other rows; if they are random, seed them)"
            )
        if not all(same_order for _, same_order in results):
            job.run.fall_back(
                "The loader does not repeat the order that it had before the checkpoint, so the numbers will differ "
                "from an unbroken run's. Seed its shuffling."
            )
