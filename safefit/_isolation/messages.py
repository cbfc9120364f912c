"""What parent and child tell each other, as files in a private folder. A file outlives a writer that crashes."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle

_REQUEST, _OUTCOME, _WARNINGS, _BASELINE = "request", "outcome", "warnings", "baseline"


class Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    limit: int | None
    preloaded: list[str]
    watched: bool


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    traceback: str = ""


class _Outward(cloudpickle.Pickler):
    """Notes the classes that travel by value. Coming back that way, they would overwrite the parent's own methods."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        if isinstance(item, type) and reduced is not NotImplemented:
            self.classes.append(item)
        return reduced


class _Homeward(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._places = {id(kind): place for place, kind in enumerate(classes)}

    def persistent_id(self, item: Any) -> int | None:
        return self._places.get(id(item))


class _AtHome(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, place: Any) -> type:
        return self._classes[place]


def write_request(folder: Path, request: Request) -> list[type]:
    with (folder / _REQUEST).open("wb") as file:
        pickler = _Outward(file)
        try:
            pickler.dump(request)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise TypeError(
                f"The function or an argument cannot be sent to a child process: {error}. Create that object inside "
                "the function."
            ) from error
        pickler.dump(classes := list(pickler.classes))
    return classes


def read_request(folder: Path) -> tuple[Request, list[type]]:
    with (folder / _REQUEST).open("rb") as file:
        unpickler = pickle.Unpickler(file)
        both = unpickler.load(), unpickler.load()
    (folder / _REQUEST).unlink()
    return both


def write_outcome(folder: Path, outcome: Outcome, classes: list[type]) -> None:
    with (folder / "unfinished").open("wb") as file:
        _Homeward(file, classes).dump(outcome)
    os.replace(file.name, folder / _OUTCOME)


def read_outcome(folder: Path, classes: list[type]) -> Outcome | None:
    if not (folder / _OUTCOME).exists():
        return None
    with (folder / _OUTCOME).open("rb") as file:
        return _AtHome(file, classes).load()


def can_travel(item: Any, classes: list[type]) -> bool:
    """Many exceptions pickle, but do not load again, or come back with another message."""
    buffer = io.BytesIO()
    try:
        _Homeward(buffer, classes).dump(item)
        return str(_AtHome(io.BytesIO(buffer.getvalue()), classes).load()) == str(item)
    except Exception:
        return False


def write_warning(folder: Path, warning: tuple[Warning, type[Warning], str, int], classes: list[type]) -> None:
    with (folder / _WARNINGS).open("ab") as file:
        _Homeward(file, classes).dump(warning)


def read_warnings(folder: Path, classes: list[type]) -> Iterator[tuple[Warning, type[Warning], str, int]]:
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        (folder / _WARNINGS).open("rb") as file,
    ):
        while True:
            yield _AtHome(file, classes).load()


def write_baseline(folder: Path, size: int | None) -> None:
    """The child's memory when the function starts, and None when it has ended."""
    (folder / _BASELINE).write_text("" if size is None else f"{size}\n")


def read_baseline(folder: Path) -> int | None:
    try:
        text = (folder / _BASELINE).read_text()
    except OSError:
        return None
    return int(text) if text.endswith("\n") else None
