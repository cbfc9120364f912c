"""The command line: `python -m safefit demo` and `python -m safefit doctor`."""

import argparse


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m safefit")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="fit two GPs and a classifier on data that scikit-learn ships")
    commands.add_parser("doctor", help="print versions, devices, memory limits and the upstream faults that apply")
    if parser.parse_args().command == "doctor":
        from safefit._cli.doctor import diagnosis

        print(diagnosis())
    else:
        from safefit._cli.demo import run_demo

        run_demo()


if __name__ == "__main__":
    main()
