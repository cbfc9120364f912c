"""`isolated`: the child's side."""

import contextlib
import faulthandler
import importlib
import os
import sys
import traceback
import warnings
from pathlib import Path

import psutil

from safefit._api.models import moved_to_cpu
from safefit._core.memory.host import HOST
from safefit._core.reporting.progress import Progress
from safefit._isolation import messages
from safefit._isolation.process import private_memory


def main(name: str) -> None:
    """Run the request in the folder `name`, and leave its outcome there."""
    if not sys.stdin.read():  # The parent writes to it once the guard is watching.
        return
    faulthandler.enable()
    with contextlib.suppress(OSError):  # The OOM killer picks the largest process, which may well be the notebook.
        Path("/proc/self/oom_score_adj").write_text("1000")
    folder = Path(name)
    classes: list[type] = []
    try:
        request, classes = messages.read_request(folder)
        result = moved_to_cpu(_call(request, folder, classes), copy=False)
        try:
            messages.write_outcome(folder, messages.Outcome(result), classes)
        except Exception as error:
            error.add_note("The function ended, but its result could not be sent back. Return one that pickles.")
            raise
    except SystemExit:
        raise
    except BaseException as error:
        outcome = messages.Outcome(None, messages.portable(error, classes), traceback.format_exc())
        messages.write_outcome(folder, outcome, classes)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A thread that the function left running must not hold up its result.


def _call(request: messages.Request, folder: Path, classes: list[type]) -> object:
    def pass_on(message: Warning, category: type[Warning], filename: str, line: int, *_: object, **__: object) -> None:
        files = {getattr(module, "__dict__", {}).get("__file__"): name for name, module in list(sys.modules.items())}
        issued = messages.Issued(messages.portable(message, classes), filename, line, files.get(filename))
        messages.write_warning(folder, issued, classes)

    for name in request.preloaded:
        importlib.import_module(name)
    Progress.watched_elsewhere = request.watched
    warnings.simplefilter("default")  # The parent's filters decide.
    warnings.showwarning = pass_on  # type: ignore[assignment]
    if request.limit is not None:
        HOST.trim()
        HOST.ceiling = HOST.used() + request.limit
        messages.write_baseline(folder, private_memory(psutil.Process()))
    try:
        return request.function(*request.args)
    finally:
        messages.write_baseline(folder, None)
