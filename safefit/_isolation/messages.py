"""What parent and child tell each other, as files in a private folder. A file outlives a writer that crashes."""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np

from safefit._tables.arrays import mapping_of

_REQUEST, _OUTCOME, _WARNINGS, _BASELINE = "request", "outcome", "warnings", "baseline"


class Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    limit: int | None
    preloaded: list[str]
    watched: bool


class Issued(NamedTuple):
    message: Warning
    filename: str
    line: int
    module: str | None


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    traceback: str = ""


class _RequestPickler(cloudpickle.Pickler):
    """A pickler that lists the classes which travel by value.

    Coming back that way, they would overwrite the parent's own methods.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, np.ndarray) and (reference := _reference_to_file(item)) is not None:
            return reference
        reduced = super().reducer_override(item)
        if isinstance(item, type) and reduced is not NotImplemented:
            self.classes.append(item)
        return reduced


def _reference_to_file(item: np.ndarray) -> tuple[object, ...] | None:
    """Reduce a memmap to its file's name. It may be larger than memory, so the child maps the file for itself."""
    whole: Any = item
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if mapping_of(item) is None or whole.filename is None or not os.path.exists(whole.filename):
        return None
    offset = whole.offset + item.ctypes.data - whole.ctypes.data
    return _mapped, (whole.filename, whole.mode == "r", item.shape, item.dtype, offset, item.strides)


def _mapped(
    filename: str, read_only: bool, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(filename, mode="r" if read_only else "r+"), offset, strides)


class _ReplyPickler(cloudpickle.Pickler):
    """A pickler that sends the request's classes back by their place in its list."""

    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._places = {id(kind): place for place, kind in enumerate(classes)}

    def persistent_id(self, item: object) -> int | None:
        return self._places.get(id(item))


class _ReplyUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, place: int) -> type:
        return self._classes[place]


def write_request(folder: Path, request: Request) -> list[type]:
    with (folder / _REQUEST).open("wb") as file:
        pickler = _RequestPickler(file)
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
        _ReplyPickler(file, classes).dump(outcome)
    os.replace(file.name, folder / _OUTCOME)


def read_outcome(folder: Path, classes: list[type]) -> Outcome | None:
    if not (folder / _OUTCOME).exists():
        return None
    with (folder / _OUTCOME).open("rb") as file:
        return _ReplyUnpickler(file, classes).load()


def portable(error: BaseException, classes: list[type]) -> Any:
    """Return what loads as `error`, as nearly as can be.

    Many exceptions pickle, but their `__init__` garbles or refuses that.
    """
    text, kinds = str(error), [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    if str(_after_the_trip(error, classes)) == text:
        return error
    nearest = [_Rebuilt(kinds[0], error.args, vars(error)), _Rebuilt(kinds[0], (text,), {})]
    nearest += [_Rebuilt(kind, (f"{kinds[0].__name__}: {text}",), {}) for kind in kinds[1:]]
    return next(each for each in nearest if _after_the_trip(each, classes) is not None)


class _Rebuilt:
    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> Any:
        return _without_init, self._parts


def _without_init(kind: Any, args: tuple[object, ...], attributes: dict[str, object]) -> BaseException:
    error: BaseException = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def _after_the_trip(item: object, classes: list[type]) -> object:
    buffer = io.BytesIO()
    try:
        _ReplyPickler(buffer, classes).dump(item)
        str(loaded := _ReplyUnpickler(io.BytesIO(buffer.getvalue()), classes).load())
    except Exception:
        return None
    return loaded


def write_warning(folder: Path, warning: Issued, classes: list[type]) -> None:
    with (folder / _WARNINGS).open("ab") as file:
        _ReplyPickler(file, classes).dump(warning)


def read_warnings(folder: Path, classes: list[type]) -> Iterator[Issued]:
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        (folder / _WARNINGS).open("rb") as file,
    ):
        while True:
            yield _ReplyUnpickler(file, classes).load()


def write_baseline(folder: Path, size: int | None) -> None:
    """Record the child's memory when the function starts, and None when it has ended."""
    (folder / _BASELINE).write_text("" if size is None else f"{size}\n")


def read_baseline(folder: Path) -> int | None:
    with contextlib.suppress(OSError):
        return int(text) if (text := (folder / _BASELINE).read_text()).endswith("\n") else None
    return None
