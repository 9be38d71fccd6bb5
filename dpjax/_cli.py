"""The `dpjax` command. JAX is imported only by `doctor`."""

import argparse
import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from dpjax._launch import faults, job, launchers, network, resources, secret, supervisor, terminal
from dpjax._launch.nodes.cluster import Cluster


def _at_least(least: int, most: float = float("inf")) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {most}")
        return int(text)

    return parse


def _nodes(text: str) -> tuple[int | None, int]:
    """Parses `--nodes` into (MIN, MAX). MIN is None for a fixed number."""
    count = _at_least(1, most=launchers.MOST_TASKS)
    if ":" not in text:
        return None, count(text)
    least, most = map(count, text.split(":", 1))
    if least > most:
        raise argparse.ArgumentTypeError(f"{text!r} is not MIN:MAX, such as 2:4")
    return least, most


def _parser() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="dpjax", description="Data-parallel training for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script in several processes", allow_abbrev=False)
    commands.add_parser("doctor", help="check devices, versions, links, collectives and gradients")

    def option(flag: str, name: str, kind: Any, default: Any, text: str) -> None:
        run.add_argument(flag, metavar=name, type=kind, default=default, help=text)

    natural, on_a_host = _at_least(0), _at_least(1, most=4096)
    option("-n", "N", on_a_host, None, "processes on this host (default: one for each GPU, or 1)")
    option("--devices-per-process", "D", on_a_host, None, "GPUs, or virtual devices on a CPU host")
    option("--nodes", "M", _nodes, None, "hosts in the job, or MIN:MAX; run this command on each")
    option("--node-rank", "R", natural, None, "this host's number, from 0")
    option("--coordinator", "HOST:PORT", str, None, "an address of node 0")
    option("--max-restarts", "K", natural, 0, "how often to start a failed job again (default: 0)")
    option("--timeout", "S", str, None, "seconds that a process may be silent or missing (1800)")
    run.add_argument("-m", action="store_true", help="the script is a module, as for python -m")
    run.add_argument("script", nargs=argparse.PARSER, help="a Python file and its arguments")
    return parser, run


def _task(args: argparse.Namespace) -> launchers.Task | None:
    """This launcher's place among those that a scheduler has started, unless the flags give it."""
    if args.node_rank is not None and args.coordinator and args.nodes:
        return None
    if args.nodes == (None, 1) or job.is_child_of_a_rank():
        return None
    task = launchers.find_task(os.environ, args.coordinator)
    if task and args.nodes and not (args.nodes[0] or args.nodes[1]) <= task.size <= args.nodes[1]:
        raise ValueError(
            f"--nodes does not allow the {task.size} tasks that were started. Start one "
            "`dpjax run` on each node, or leave out --nodes."
        )
    return task


def _cluster(args: argparse.Namespace, script: Sequence[str]) -> Cluster:
    task = _task(args)
    least, nodes = args.nodes or (None, task.size if task else 1)
    node = task.rank if task and args.node_rank is None else args.node_rank
    coordinator = task.coordinator if task else args.coordinator
    if nodes > 1 and (node is None or not coordinator):
        raise ValueError("--nodes needs --node-rank and --coordinator")
    if (node or 0) >= nodes:
        raise ValueError(f"--node-rank {node} is not below the {nodes} nodes of --nodes")
    host, port = network.split_address(coordinator) if coordinator else ("", 0)
    # The script may lie at different paths on different hosts.
    command = [os.path.basename(script[0]), *script[1:]]
    # A node that comes back to an elastic job may do so in another allocation.
    command += [] if least else [os.environ.get("SLURM_JOB_ID", "")]
    identity = repr([least, nodes, os.environ.get("DPJAX_JOB_ID") or command])
    return Cluster(
        nodes,
        node or 0,
        host if nodes > 1 else "127.0.0.1",
        port,
        hashlib.sha256(identity.encode()).hexdigest(),
        args.max_restarts,
        job.default_timeout(os.environ) if args.timeout is None else job.seconds(args.timeout),
        least,
    )


def main(argv: Sequence[str] | None = None) -> int:
    terminal.open_missing_streams()
    parser, run = _parser()
    args = parser.parse_args(argv)
    if args.command == "doctor":
        from dpjax._doctor.examine import examine

        return examine()
    script = args.script[1:] if args.script[0] == "--" else args.script
    if not args.m and not os.path.isfile(script[0]):
        run.error(f"there is no file {script[0]!r}. Name a Python script: dpjax run train.py")
    try:
        cluster = _cluster(args, script)
        shares = resources.share_out(args.n, args.devices_per_process, cluster.nodes)
    except (ValueError, RuntimeError) as error:
        run.error(str(error))
    cluster = dataclasses.replace(cluster, devices=shares[0].devices)
    if cluster.nodes == 1:
        secret.make_up()
    network.allow_many_sockets()
    try:
        return supervisor.run(["-m", *script] if args.m else script, shares, cluster)
    except (RuntimeError, TimeoutError) as error:
        faults.say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
