"""The checkpoints of one GP fit."""

import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from safefit._core.checkpoint.file import Checkpoint, CheckpointPath
from safefit._core.checkpoint.interval import SaveInterval
from safefit._core.run import Run
from safefit._gp.checkpoint.identity import floors_of, identity_of, loader_identity
from safefit._gp.loaders.batches import Batches
from safefit._gp.upstream.view import ModelView
from safefit._torch.distributed import Ranks
from safefit._torch.state import plain, random_state, restore, restore_random_state, snapshot

Entry = dict[str, Any]


class Saving(NamedTuple):
    """What a call asks of its checkpoint.

    Attributes:
        kind: The call that it belongs to.
        settings: What else has to be as it was at the save, for that call to resume.
    """

    kind: str = ""
    path: CheckpointPath = None
    every: int | None = None
    settings: Callable[[], Entry] = dict


class Checkpointer:
    """Saves the model, the random state and the loader's position, beside named entries that optimisers track.

    Making it reads the file, and changes nothing. Under a process group, rank 0's path counts, and all make the same
    calls.

    Args:
        readers: What reads the loader, for each member by name.
        is_on: Whether rank 0 has a path. If not, it does nothing.

    Raises:
        ValueError: If the file is not one that this fit can go on from.
    """

    def __init__(
        self,
        view: ModelView,
        run: Run,
        ranks: Ranks,
        loader: Iterable[object] | None,
        readers: Mapping[str, Batches],
        saving: Saving,
        is_on: bool,
    ) -> None:
        self.is_on, self._interval, self._is_alone = is_on, SaveInterval(saving.path, saving.every), ranks.size == 1
        self._view, self._run, self._ranks, self._readers, self._settings = view, run, ranks, readers, saving.settings
        self._entries: dict[str, Entry | Callable[[], Entry]] = {}
        self._file: Checkpoint | None = None
        self.saved_steps = 0
        self._state: Entry = {}
        if not is_on:
            return
        self._modules, self._dtype = view.modules(with_transforms=loader is not None), str(view.dtype)
        identity = identity_of(view, with_transforms=loader is not None, with_data=loader is None)
        identity["model"] |= saving.settings() | {"number of ranks": ranks.size}
        for rank, data in enumerate(ranks.all_gather(identity["data"] | loader_identity(loader))):
            identity["data"] |= {label + f" on rank {rank}" * (rank > 0): value for label, value in data.items()}
        self._knows_the_data = "the loader's tensor 0" in identity["data"]
        self._file = Checkpoint(saving.path, saving.kind, identity) if ranks.is_main else None
        if (saved := ranks.broadcast(None if self._file is None else self._file.load())) is None:
            return
        if self._dtype not in (dtypes := saved.progress["dtypes"]):
            raise self.refusal(f"it is of another model ({dtypes[0]} against {self._dtype})")
        try:
            self._state = torch.load(io.BytesIO(saved.payload), map_location="cpu", weights_only=True)
        except Exception as error:
            raise self.refusal("it holds something other than tensors and plain values") from error
        self.saved_steps, self._saved_dtypes, self._entries = saved.progress["steps"], dtypes, self._state["entries"]

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"Cannot resume: {cause}.") if self._file is None else self._file.refusal(cause)

    def resume(self, upcast: Callable[[], None]) -> None:
        """Go back to the checkpoint, if there is one. A refusal leaves the model as it was."""
        run, state, self._state = self._run, self._state, {}
        if state:
            own = state["ranks"][self._ranks.rank]
            self._return_loaders_to(own["loaders"])
            if self._saved_dtypes[-1] != self._dtype:
                upcast()
            self._dtype = self._saved_dtypes[0]
            restore(self._modules, state["modules"])
            restore_random_state(own["random"], self._view.device)
            run.steps = run.resumed_at = self.saved_steps
            run.loss = state["loss"]
        self._interval.start(run.steps)

    def recall(self, name: str) -> Entry | None:
        """Return what the checkpoint held under this name, unless that has been tracked anew since."""
        return entry if isinstance(entry := self._entries.get(name), dict) else None

    def forget(self, name: str) -> None:
        self._entries.pop(name, None)

    def track(self, name: str, state_dict: Callable[[], Entry]) -> None:
        """Store what `state_dict` returns at each save from now on."""
        if self.is_on:
            self._entries[name] = state_dict

    def save_if_due(self) -> None:
        """Call this wherever the state is one to resume from."""
        if self.is_on and self._ranks.sum(self._ranks.is_main and self._interval.is_due(self._run.steps)):
            self.save()

    def save(self) -> None:
        if not self.is_on:
            return
        with self._interval.saving(self._run.steps):
            loaders = {name: batches.place() for name, batches in self._readers.items()}
            ranks = self._ranks.all_gather({"random": random_state(self._view.device), "loaders": loaders})
            if self._file is None:
                return
            entries = plain({name: entry() if callable(entry) else entry for name, entry in self._entries.items()})
            modules = snapshot(self._modules, copy=False)
            state = {"modules": modules, "entries": entries, "ranks": ranks, "loss": self._run.loss}
            progress: Entry = {"steps": self._run.steps, "dtypes": [self._dtype, str(self._view.dtype)]}
            progress["moved"] = floors_of(self._view)
            self._file.identity["model"] |= self._settings()
            self._file.save(progress, lambda file: torch.save(state, file))

    def save_after_interrupt(self) -> None:
        """Save, unless under a process group. Ranks hear Ctrl-C at different points, so there the last save stands."""
        if self._is_alone:
            self.save()

    def close(self) -> None:
        """Let go of the optimisers' state and of the loader."""
        self._entries, self._state, self._readers, self._settings = {}, {}, {}, dict

    def _return_loaders_to(self, places: Entry) -> None:
        before = random_state(self._view.device)
        results = [batches.return_to(places[name]) for name, batches in self._readers.items()]
        restore_random_state(before, self._view.device)
        if self._ranks.sum(not self._knows_the_data and not all(same_rows for same_rows, _ in results)):
            raise self.refusal(
                "it is of other data (the loader's first epoch gave other rows; if they are random, seed them)"
            )
        if not all(same_order for _, same_order in results):
            self._run.fall_back(
                "The loader does not repeat the order that it had before the checkpoint, so the numbers will differ "
                "from an unbroken run's. Seed its shuffling."
            )
