"""The checkpoint file: a ZIP archive of a JSON manifest and one payload. docs/checkpoints.md gives the format."""

import contextlib
import errno
import glob
import json
import os
import secrets
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from safefit._core.checkpoint.identity import Identity, difference
from safefit._core.errors import warn

CheckpointPath = str | os.PathLike[str] | None

_FORMAT, _VERSION = "safefit checkpoint", 1
_MANIFEST, _PAYLOAD = "manifest.json", "payload"
_TAG_BYTES = 4


class Saved(NamedTuple):
    progress: dict[str, Any]
    payload: bytes


class Checkpoint:
    """One checkpoint file, which is replaced atomically.

    Args:
        kind: The call that it belongs to.

    Raises:
        OSError: If the path cannot be written.
    """

    def __init__(self, path: CheckpointPath, kind: str, identity: Identity) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint={path!r} is not a path. Pass the name of a file, such as 'fit.ckpt'.")
        self.path = Path(path).expanduser().resolve()
        self._kind, self.identity = kind, json.loads(json.dumps(identity))
        self._has_warned = False
        self._require_writable()
        self._known = self._stamp()

    def load(self) -> Saved | None:
        """Read the file, or return None if there is none. Raises ValueError for one that this fit cannot go on from."""
        if self._known is None:
            return None
        with self.path.open("rb") as file:
            try:
                archive = zipfile.ZipFile(file)
                manifest = json.loads(archive.read(_MANIFEST))
                obstacle = self._obstacle_in(manifest)
                saved = None if obstacle else Saved(manifest["progress"], archive.read(_PAYLOAD))
            except MemoryError:
                raise
            except Exception as error:  # Damage shows as any of a dozen types, by where it lies.
                obstacle = f"it is truncated, damaged or not a safefit checkpoint ({error})"
        if obstacle:
            raise self.refusal(obstacle)
        return saved

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {self.path}: {cause}. The file is as it was. To start afresh, pass another path or "
            "delete it."
        )

    def save(self, progress: dict[str, Any], write_payload: Callable[[IO[bytes]], object]) -> None:
        """Write the file. A failure only warns, because the fit in memory is worth more than its copy."""
        manifest = {"format": _FORMAT, "version": _VERSION, "kind": self._kind, **self.identity, "progress": progress}
        partial = self._partial_path()
        try:
            with partial.open("xb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(_MANIFEST, json.dumps(manifest))
                    with archive.open(_PAYLOAD, "w", force_zip64=True) as payload:
                        write_payload(payload)
                file.flush()
                os.fsync(file.fileno())
            if self._stamp() not in (self._known, None):
                raise FileExistsError("something else has written to it, such as another fit with the same path")
            written = self._stamp(partial)
            os.replace(partial, self.path)
            self._known = written
            _sync_folder(self.path.parent)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"The checkpoint {self.path} could not be saved, and the fit goes on: {error}", RuntimeWarning)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _obstacle_in(self, manifest: dict[str, Any]) -> str | None:
        if manifest["format"] != _FORMAT:
            return "it is not a safefit checkpoint"
        if manifest["version"] > _VERSION:
            return f"it has the newer format version {manifest['version']}, and needs an upgrade of safefit"
        if manifest["kind"] != self._kind:
            return f"it is of another model or call ({manifest['kind']} against {self._kind})"
        for section, name in (("model", "another model"), ("data", "other data")):
            # The model may be as the saved fit found it, or as that left it.
            as_left = manifest[section] | manifest["progress"].get("moved", {})
            if (found := difference(manifest[section], ours := self.identity[section])) and difference(as_left, ours):
                return f"it is of {name} ({found})"
        return None

    def _require_writable(self) -> None:
        try:
            if self.path.exists() and not self.path.is_file():
                raise OSError(errno.EISDIR if self.path.is_dir() else errno.EINVAL, "it is not a regular file")
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
            try:
                self._partial_path().write_bytes(b"?")  # On a full disk the file is created, and only the write fails.
            finally:  # This takes the trial file away, and those of fits that were killed during a write.
                for partial in self.path.parent.glob(f".{glob.escape(self.path.name)}.{'?' * 2 * _TAG_BYTES}.partial"):
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The checkpoint {self.path} cannot be written: {error.strerror}. Name a file in a folder that exists "
                "and is writable.",
            ) from None

    def _partial_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.{secrets.token_hex(_TAG_BYTES)}.partial")

    def _stamp(self, path: Path | None = None) -> tuple[int, int] | None:
        try:
            status = (path or self.path).stat()
        except FileNotFoundError:
            return None
        return status.st_mtime_ns, status.st_size


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut. Windows and some network file systems have no such call."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
