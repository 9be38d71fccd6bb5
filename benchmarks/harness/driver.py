"""Jobs of long-lived workers that a driver calls in turn, so that variants are interleaved."""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.harness.hosts import ADDRESSES
from dpjax._launch.resources import ALLOCATOR, usable_gpus

ROOT = Path(__file__).parents[2]
GPUS = usable_gpus(os.environ)
# Process settings: the usual way, and the two things that `dpjax run` adds to it.
SETTINGS = {
    "default": (False, False),
    "allocator": (True, False),
    "scheduler": (False, True),
    "both": (True, True),
}


@dataclasses.dataclass
class Job:
    workers: list[Connection]

    def __call__(self, function: str, *args: Any) -> list[Any]:
        """Calls a function of the workers' module in every worker, and returns each result."""
        for worker in self.workers:
            worker.send((function, args))
        return [worker.recv() for worker in self.workers]

    def timer(self, variant: str, count: int) -> Callable[[], float]:
        """A function that returns the slowest worker's milliseconds for each repetition."""
        return lambda: max(result["ms"] for result in self("time", variant, count))


@contextlib.contextmanager
def start(
    module: str,
    processes: int,
    settings: str = "dpjax run",
    python: str = sys.executable,
    hosts: Sequence[Sequence[str]] = (),
    **environment: str,
) -> Iterator[Job]:
    """Starts workers by `dpjax run`, or by hand with one of `SETTINGS`.

    Each has a GPU or is pinned to a core. With `hosts`, from `two_hosts`, one runs on each.
    """
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/driver")
        server.listen()
        server.settimeout(120)
        script = [str(Path(__file__).with_name("worker.py")), module, f"{folder}/driver"]
        env = {k: v for k, v in os.environ.items() if k not in ALLOCATOR}
        env |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment}
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several jobs take turns on each GPU.
        env["MASTER_ADDR"] = ADDRESSES[0] if hosts else "127.0.0.1"
        env |= {"GLOO_SOCKET_IFNAME": "cable", "JAX_PLATFORMS": "cpu"} if hosts else {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        cores = sorted(os.sched_getaffinity(0))

        def placed(rank: int) -> list[str]:
            pinned = ["taskset", "-c", str(cores[rank % len(cores)])]
            return [*hosts[rank], *pinned] if hosts else [] if GPUS else pinned

        launcher = [python, "-m", "dpjax", "run"]
        if settings == "dpjax run" and hosts:
            launcher += ["-n", "1", "--nodes", "2", "--coordinator", f"{ADDRESSES[0]}:{port}"]
            children = [
                subprocess.Popen([*placed(i), *launcher, "--node-rank", str(i), *script], env=env)
                for i in range(2)
            ]
        elif settings == "dpjax run":
            launcher += ["-n", str(processes), *(["--devices-per-process", "1"] if GPUS else [])]
            children = [subprocess.Popen([*launcher, *script], env=env)]
        else:
            allocator, scheduler = SETTINGS[settings]
            env |= {"MASTER_PORT": str(port), "WORLD_SIZE": str(processes)}
            env |= ALLOCATOR if allocator else {}
            children = []
            for rank in range(processes):
                command = [*placed(rank), *(["chrt", "--batch", "0"] if scheduler else [])]
                own = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                own |= {"JAX_LOCAL_DEVICE_IDS": str(rank)} if GPUS and not hosts else {}
                command += [python, "-P", *script]
                children.append(subprocess.Popen(command, env=own, stdout=subprocess.DEVNULL))
        try:
            workers = [Connection(server.accept()[0].detach()) for _ in range(processes)]
            job = Job(sorted(workers, key=lambda worker: worker.recv()))
            yield job
            for worker in job.workers:
                worker.close()
            for child in children:
                child.wait(60)
        finally:
            for child in children:
                child.kill()


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer's results over `rounds` rounds, in alternating order."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        for name in list(timers)[:: -1 if number % 2 else 1]:
            times[name].append(timers[name]())
    return times


def spread(values: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": round(median, 4), "q1": round(low, 4), "q3": round(high, 4)}


def fastest(times: Mapping[str, Sequence[float]], names: Sequence[str]) -> str:
    return min(names, key=lambda name: statistics.median(times[name]))


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Of the times within each round, which cancels slow drift of the machine."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="few rounds and small sizes")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for the JSON")
    parser.add_argument(
        "--torch",
        default=sys.executable,
        metavar="PYTHON",
        help="the Python that has PyTorch (default: this one), or 'none' to leave PyTorch out",
    )
    return parser


def report(name: str, out: Path, tables: Mapping[str, Mapping[str, Any]], **notes: Any) -> None:
    """Prints `tables[title][column][row]` as Markdown, and writes them as JSON."""
    for title, columns in tables.items():
        print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
        for row in dict.fromkeys(row for column in columns.values() for row in column):
            print(f"| {row} | {' | '.join(_cell(c.get(row)) for c in columns.values())} |")
    machine = {"cores": len(os.sched_getaffinity(0)), "system": platform.machine()}
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(json.dumps({**machine, **notes, **tables}, indent=1) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "{} ({} to {})".format(*(_cell(value[key]) for key in ("median", "q1", "q3")))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def isolate() -> None:
    """Starts this benchmark again in a network namespace of its own, where all traffic is ours."""
    if "DPJAX_BENCHMARK_ISOLATED" not in os.environ:
        script = 'ip link set lo up && DPJAX_BENCHMARK_ISOLATED=1 GLOO_SOCKET_IFNAME=lo exec "$@"'
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "-", *command]
        )


def wire_megabytes(run: Callable[[], object], count: int = 1) -> float:
    """What the loopback carries, with TCP's headers, for each of `run`'s `count` repetitions."""

    def sent() -> int:
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")

    before = sent()
    run()
    return (sent() - before) / count / 1e6
