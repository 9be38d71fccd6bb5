"""The `dpjax` command. JAX is imported only by `doctor`."""

import argparse
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dpjax._launch import job, network, resources, supervisor
from dpjax._launch.rendezvous import Cluster


def _at_least(least: int, most: float = float("inf")) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {most}")
        return int(text)

    return parse


def _parser() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="dpjax", description="Data-parallel training for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script in several processes", allow_abbrev=False)
    commands.add_parser("doctor", help="check devices, versions, links and collectives")

    def option(flag: str, name: str, kind: Any, default: Any, text: str) -> None:
        run.add_argument(flag, metavar=name, type=kind, default=default, help=text)

    positive, natural, on_a_host = _at_least(1), _at_least(0), _at_least(1, most=4096)
    option("-n", "N", on_a_host, None, "processes on this host (default: one for each GPU, or 1)")
    option("--devices-per-process", "D", on_a_host, None, "GPUs, or virtual devices on a CPU host")
    option("--nodes", "M", positive, 1, "hosts in the job; run the same command on each")
    option("--node-rank", "R", natural, None, "this host's number, from 0")
    option("--coordinator", "HOST:PORT", str, None, "an address of node 0")
    option("--max-restarts", "K", natural, 0, "how often to start a failed job again (default: 0)")
    option("--timeout", "S", str, None, "seconds that a process may be silent or missing (1800)")
    run.add_argument("-m", action="store_true", help="the script is a module, as for python -m")
    run.add_argument("script", nargs=argparse.PARSER, help="a Python file and its arguments")
    return parser, run


def _cluster(args: argparse.Namespace, script: Sequence[str]) -> Cluster:
    if args.nodes > 1 and (args.node_rank is None or not args.coordinator):
        raise ValueError("--nodes needs --node-rank and --coordinator")
    if (args.node_rank or 0) >= args.nodes:
        raise ValueError(f"--node-rank {args.node_rank} is not below --nodes {args.nodes}")
    host, port = network.split_address(args.coordinator) if args.coordinator else ("", 0)
    # The script may lie at different paths on different hosts.
    command = [os.path.basename(script[0]), *script[1:], os.environ.get("SLURM_JOB_ID")]
    identity = repr([args.nodes, os.environ.get("DPJAX_JOB_ID") or command])
    return Cluster(
        args.nodes,
        args.node_rank or 0,
        host if args.nodes > 1 else "127.0.0.1",
        port,
        hashlib.sha256(identity.encode()).hexdigest(),
        args.max_restarts,
        job.default_timeout(os.environ) if args.timeout is None else job.seconds(args.timeout),
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser, run = _parser()
    args = parser.parse_args(argv)
    if args.command == "doctor":
        from dpjax._doctor import examine

        return examine()
    script = args.script[1:] if args.script[0] == "--" else args.script
    if not args.m and not os.path.isfile(script[0]):
        run.error(f"there is no file {script[0]!r}. Name a Python script: dpjax run train.py")
    try:
        cluster = _cluster(args, script)
        shares = resources.share_out(args.n, args.devices_per_process, cluster.nodes)
    except ValueError as error:
        run.error(str(error))
    try:
        return supervisor.run(["-m"] * args.m + script, shares, cluster)
    except RuntimeError as error:
        print(f"dpjax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
