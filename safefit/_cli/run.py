"""`safefit run`: a script or a module as Python would run it, under `install`."""

import atexit
import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

from safefit._core.memory.sizes import MemoryLimit
from safefit._install.api import install


def run_program(target: str, arguments: list[str], is_module: bool, memory_limit: MemoryLimit) -> None:
    """Run it as `__main__`. Its exceptions reach the interpreter, which gives the usual exit status for each."""
    installation, process = install(memory_limit), os.getpid()
    sys.argv = ["-m" if is_module else target, *arguments]
    try:
        main = _module_named(target) if is_module else _script_at(target)
        loader: Any = main.__loader__
        code = loader.get_code(main.__name__)
        # This runs after the program's own threads and exit handlers, and not in the children that it forks.
        atexit.register(lambda: os.getpid() == process and print(installation, file=sys.__stderr__))
        # `runpy` would take the module away again, before those threads and handlers have pickled its classes.
        vars(main).update(__name__="__main__", __builtins__=builtins)
        sys.modules["__main__"] = main
        exec(code, vars(main))
    except BaseException as error:
        _print_from(error.__traceback__)
        raise


def _module_named(name: str) -> ModuleType:
    _search_first(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One that its package imports.
            raise
        spec = None
    main = _module_of(spec, f"No module named {name}")
    sys.argv[0] = main.__file__ or name
    return main


def _script_at(path: str) -> ModuleType:
    full = os.path.join(os.getcwd(), path)
    if not os.path.exists(full):
        print(f"safefit run: can't open file {full!r}: No such file or directory", file=sys.stderr)
        raise SystemExit(2)
    if (finder := pkgutil.get_importer(full)) is not None:  # A folder or a zip file.
        _search_first(full)
        return _module_of(finder.find_spec("__main__"), f"can't find '__main__' module in {full!r}")
    _search_first(os.path.dirname(os.path.realpath(full)))
    main = ModuleType("__main__")
    loader = SourcelessFileLoader if path.endswith(".pyc") else _ScriptLoader
    vars(main).update(__file__=full, __cached__=None, __loader__=loader("__main__", full))
    return main


class _ScriptLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)  # Python caches no bytecode for a script.


def _module_of(spec: ModuleSpec | None, otherwise: str) -> ModuleType:
    if spec is None:
        raise SystemExit(f"safefit run: {otherwise}")
    return importlib.util.module_from_spec(spec)


def _search_first(folder: str) -> None:
    """Put the program's folder where Python has put safefit's."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _print_from(entry: TracebackType | None) -> None:
    """Leave safefit's own frames, and those that started it, out of the traceback that ends the process."""
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith((__name__, "importlib.")):
        entry = entry.tb_next
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(entry), entry)
