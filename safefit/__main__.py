"""The command line: `safefit run`, `safefit demo` and `safefit doctor`, also as `python -m safefit`."""

import argparse
import contextlib

from safefit._core.memory.sizes import MemoryLimit, parse_limit


def main() -> None:
    parser = argparse.ArgumentParser(prog="safefit", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="fit two GPs and a classifier on data that scikit-learn ships")
    commands.add_parser("doctor", help="print versions, devices, memory limits and the upstream faults that apply")
    run = commands.add_parser(
        "run",
        help="run a program with safefit behind the names of BoTorch and XGBoost",
        usage="safefit run [--memory-limit SIZE] (script.py | -m module) [argument ...]",
        allow_abbrev=False,
    )
    run.add_argument("--memory-limit", type=_memory_limit, metavar="SIZE", help="for each call: 4G, 512MiB or 50%%")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    given = parser.parse_args()
    if given.command == "run":
        from safefit._cli.run import run_program

        if not (program := given.program[given.program[:1] == ["--"] :]):
            run.error("name a script, or a module after -m")
        run_program(program[0], program[1:], given.is_module, given.memory_limit)
    elif given.command == "doctor":
        from safefit._cli.doctor import diagnosis

        print(diagnosis())
    else:
        from safefit._cli.demo import run_demo

        run_demo()


def _memory_limit(text: str) -> MemoryLimit:
    limit: MemoryLimit = text
    with contextlib.suppress(ValueError):
        limit = int(text) if text.isdigit() else float(text)
    try:
        parse_limit(limit)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return limit


if __name__ == "__main__":
    main()
