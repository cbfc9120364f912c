"""The command line: `python -m safefit demo`."""

import argparse


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m safefit")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="fit two GPs and a classifier on data that scikit-learn ships")
    parser.parse_args()

    from safefit._demo import run_demo

    run_demo()


if __name__ == "__main__":
    main()
