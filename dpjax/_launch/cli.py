"""The `dpjax` command."""

import argparse
import os
from collections.abc import Sequence

from dpjax._launch import resources, supervisor


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dpjax", description="Data-parallel training for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script in several processes", allow_abbrev=False)
    run.add_argument(
        "-n", type=_positive, help="processes on this host (default: one per GPU, or 1)"
    )
    run.add_argument(
        "--devices-per-process",
        type=_positive,
        metavar="D",
        help="GPUs for each process, or virtual devices on a host without GPUs",
    )
    run.add_argument("script", nargs=argparse.PARSER, help="a Python file and its arguments")
    args = parser.parse_args(argv)
    script = args.script[1:] if args.script[0] == "--" else args.script
    if not os.path.exists(script[0]):
        run.error(f"there is no file {script[0]!r}. Name a Python script: dpjax run train.py")
    try:
        shares = resources.share_out(args.n, args.devices_per_process)
    except ValueError as error:
        run.error(str(error))
    return supervisor.run(script, shares)
