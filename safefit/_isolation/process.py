"""The child process, from its start to its certain end."""

import codecs
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil

from safefit._isolation import messages

_BOOTSTRAP = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
    "from safefit._isolation.{} import {} as main; main(*arguments)"
)
_SLOW_POLL_SECONDS = 0.2
_SECONDS_TO_SAVE = 3
_TAIL_CHARACTERS = 2000


class Child:
    """The child process, as a context manager.

    A second, tiny process kills it if this one dies without leaving the context.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_words = ""
        self._descendants_bytes, self._descendants_read = 0, 0.0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            sinks = {name: stack.enter_context((self._folder / name).open("wb")) for name in ("stdout", "stderr")}
            self._outputs = [
                (
                    name,
                    stack.enter_context((self._folder / name).open("rb")),
                    codecs.getincrementaldecoder("utf-8")("replace"),
                )
                for name in sinks
            ]
            stack.callback(self.relay_output)
            self._process = stack.enter_context(
                _start("child", "main", [str(self._folder)], stdin=subprocess.PIPE, **sinks)
            )
            stack.callback(kill_with_descendants, self._process.pid)
            arguments: list[int | str] = [os.getpid(), self._process.pid, str(self._folder)]
            watcher = stack.enter_context(_start("process", "guard", arguments, stdin=subprocess.DEVNULL))
            stack.callback(watcher.kill)
            self._status = psutil.Process(self._process.pid)
            assert self._process.stdin is not None
            with contextlib.suppress(OSError), self._process.stdin as go:
                go.write(b"go")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind is KeyboardInterrupt and sys.platform != "win32":  # A fit then saves its checkpoint.
                self._process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_SECONDS_TO_SAVE)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def memory_taken(self) -> int:
        """Measure what the function has taken so far, in the child and in the processes that it has started."""
        try:
            own = private_memory(self._status)
            if time.monotonic() > self._descendants_read + _SLOW_POLL_SECONDS:
                self._descendants_read = time.monotonic()
                self._descendants_bytes = sum(map(_unshared_memory, self._status.children(True)))
        except psutil.Error:
            return 0
        baseline = messages.read_baseline(self._folder)
        return 0 if baseline is None else own + self._descendants_bytes - baseline

    def relay_output(self) -> None:
        """Pass new output on through `sys.stdout` and `sys.stderr`, which in a notebook are not the process's own."""
        for name, file, decoder in self._outputs:
            text, stream = decoder.decode(file.read()), getattr(sys, name)
            if name == "stderr":
                self._last_words = (self._last_words + text)[-4 * _TAIL_CHARACTERS :]
            if text and stream is not None:
                with contextlib.suppress(UnicodeError):
                    print(text, end="", file=stream, flush=True)

    def cause_of_death(self) -> str:
        code = self._process.returncode
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        if code >= 0:
            cause = f"exited with code {code} before the function returned."
        elif name == "SIGKILL":
            cause = "was killed by SIGKILL, which usually means that the system ran out of memory. Set a memory_limit."
        else:
            cause = f"was ended by {name}."
        words = self._last_words.partition("\nExtension modules:")[0].strip()[-_TAIL_CHARACTERS:]
        return f"The child process {cause}" + (f" Its last output was:\n{words}" if words else "")


def private_memory(process: psutil.Process) -> int:
    """Measure resident memory, without the pages of libraries and mapped files, which the kernel can drop."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        status = ""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)  # gVisor has the file, but not these lines.
    return 1024 * sum(map(int, sizes)) if sizes else int(process.memory_info().rss)


def _unshared_memory(process: psutil.Process) -> int:
    """Measure what a descendant does not share with its parent. One that has just ended must not hide the others."""
    try:
        return int(process.memory_full_info().uss)
    except psutil.Error:
        return 0


def guard(parent: int, child: int, folder: str) -> None:
    """Wait for the parent to die, and then kill the child.

    A thread in the child could not do this: native code may hold its interpreter for hours.
    """
    with contextlib.suppress(psutil.Error):
        watched = psutil.Process(parent)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SLOW_POLL_SECONDS)
    kill_with_descendants(child)
    shutil.rmtree(folder, ignore_errors=True)


def kill_with_descendants(pid: int) -> None:
    """Kill a process and all that it has started.

    The process group reaches those whose parent has died, and the tree reaches those that have left the group.
    """
    family = []
    with contextlib.suppress(psutil.Error):
        family = [head := psutil.Process(pid), *head.children(recursive=True)]
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()


def _start(module: str, function: str, arguments: list[int | str], **streams: Any) -> subprocess.Popen[bytes]:
    given = json.dumps([[str(entry) for entry in sys.path], arguments])
    command = [sys.executable, "-u", "-P", "-c", _BOOTSTRAP.format(module, function), given]
    return subprocess.Popen(command, start_new_session=True, env=os.environ | {"PYTHONIOENCODING": "utf-8"}, **streams)
