"""The fault drill: kills, freezes and resumes real jobs. Two hosts need root."""

import collections
import contextlib
import importlib.util
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import driver, hosts

EPOCHS, TIMEOUT = 60, 10


class Run:
    """One launcher, with its output in a file."""

    def __init__(
        self,
        folder: Path,
        name: str,
        *options: Any,
        epochs: int = EPOCHS,
        prefix: Sequence[str] = (),
        **env: str,
    ) -> None:
        self.directory, self.log = folder / name, folder / f"{name}-{time.time_ns()}.log"
        script = [Path(__file__).with_name("training_job.py"), self.directory, epochs]
        command = [*prefix, sys.executable, "-m", "dpjax", "run", *options, *script]
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | env
            )

    def training(self, count: int) -> list[int]:
        """The process ids of the first `count` workers to have started training, once they have."""
        deadline = time.monotonic() + 120
        while len(pids := re.findall(r"training (\d+)\n", self.log.read_text())) < count:
            self.require(
                time.monotonic() < deadline and self.launcher.poll() is None, "did not start"
            )
            time.sleep(0.02)
        return list(map(int, pids))

    def finish(self, success: bool | None = True) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(120)
        self.require(self.launcher.returncode is not None, "hung")
        self.require(
            success in (None, self.launcher.returncode == 0), "ended with the wrong status"
        )
        return self.log.read_text()

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.launcher.kill()
            raise SystemExit(f"{self.log.read_text()[-5000:]}\nThe job {problem}.")


def digest(output: str) -> str:
    return re.findall(r"digest (\w+)", output)[-1]


def disturb(run: Run, processes: int, rng: random.Random) -> str | None:
    """Sends a signal to a random worker, and says which and when. None if the job ended first."""
    starting = rng.random() < 0.1
    if not starting:
        run.training(processes)
    time.sleep(rng.uniform(0.5, 3))
    number = signal.SIGKILL if starting else rng.choice([signal.SIGKILL, signal.SIGTERM])
    saving = not starting and any(run.directory.glob("*tmp*"))
    with contextlib.suppress(psutil.Error, IndexError):
        children = psutil.Process(run.launcher.pid).children()
        workers = [p for p in children if "dpjax._launch.worker" in p.cmdline()]
        rng.choice(workers).send_signal(number)
        if starting:
            return f"{number.name} while starting"
        return f"{number.name} during a save" if saving else number.name
    return None


def kills(folder: Path, count: int, data: str) -> dict[str, int]:
    """The job itself checks that each example is used once in each epoch."""
    resized, rng = data == "resized", random.Random(data)
    env = {} if resized else {"DATA": data}
    expected = resized or digest(Run(folder, f"{data} undisturbed", "-n", 2, **env).finish())
    signals, runs = collections.Counter[str](), 0
    while True:
        processes = rng.randint(1, 3) if resized else 2
        env |= {"BATCH": str(rng.randint(17, 40))} if resized else {}
        run = Run(folder, f"{data} {runs}", "-n", processes, **env)
        if signals.total() < count and (sent := disturb(run, processes, rng)):
            signals[sent] += 1
            output = run.finish(success=None)
        else:
            output = run.finish()
        commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
        run.require(not any(str(run.directory) in x for x in commands), "left processes behind")
        run.require("examples were used" not in output, "lost or repeated examples")
        if run.launcher.returncode == 0:
            run.require(resized or digest(output) == expected, "ended with other parameters")
            runs += 1
            if signals.total() == count:
                return {**signals, "runs": runs}


def seconds_to_end(runs: Sequence[Run], workers: int, number: int, rank: int) -> float:
    for run in runs:
        run.training(workers)
    time.sleep(2)
    output = "".join(run.log.read_text() for run in runs)
    os.kill(int(re.findall(rf"\[{rank}\] training (\d+)", output)[0]), number)
    start = time.monotonic()
    for run in runs:
        last = run.finish(success=False).splitlines()[-1]
        run.require(last.startswith(f"dpjax: rank {rank} on"), "named the wrong rank")
    return time.monotonic() - start


def endings(folder: Path) -> dict[str, float]:
    times = {}
    for rank in (0, 1):
        for fault, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            options = {"epochs": 10**6}
            run = Run(folder, f"{fault}-{rank}", "-n", 2, "--timeout", TIMEOUT, **options)
            times[f"one host, rank {rank} {fault}"] = seconds_to_end([run], 2, number, rank)
            if os.geteuid():
                continue
            nodes = [
                "--timeout",
                TIMEOUT,
                "--nodes",
                2,
                "--coordinator",
                f"{hosts.ADDRESSES[0]}:29400",
            ]
            with hosts.two_hosts() as prefixes:
                runs = [
                    Run(
                        folder,
                        f"{fault}-{rank}-two",
                        *nodes,
                        "--node-rank",
                        i,
                        prefix=prefix,
                        **options,
                    )
                    for i, prefix in enumerate(prefixes)
                ]
                times[f"two hosts, rank {rank} {fault}"] = seconds_to_end(runs, 1, number, rank)
    return times


def resharded(folder: Path) -> float:
    """How far a run moved from 2 x 2 devices to 1 x 3 ends from one that stayed on one device."""
    Run(folder, "one", KEEP="1", epochs=14).finish()
    Run(folder, "moved", "-n", 2, "--devices-per-process", 2, KEEP="1", epochs=7).finish()
    Run(folder, "moved", "--devices-per-process", 3, KEEP="1", epochs=14).finish()
    return float(np.abs(np.load(folder / "one.npy") - np.load(folder / "moved.npy")).max())


def watchdog_cost(steps: int) -> dict[str, float]:
    with driver.start("benchmarks.faults.watchdog_worker", 2) as job:
        everything, watchdog = 100 * np.max(job("idle_shares", 10), axis=0)
        return {
            "share of a core that an idle job uses, %": everything,
            "of which the watchdog's threads, %": watchdog,
            "work in each step, us": max(job("hook_microseconds")),
            **{
                f"resident MB after {number * steps // 4:,} steps": max(
                    job("memory_after", steps // 4)
                )
                for number in (1, 2, 3, 4)
            },
        }


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--only-kills", action="store_true")
    args = parser.parse_args()
    counts = {"batches": 17, "Grain": 17, "PyTorch": 16, "resized": 10}
    if args.torch == "none" or not importlib.util.find_spec("torchdata"):
        del counts["PyTorch"]
    with tempfile.TemporaryDirectory() as name:
        folder, tables = Path(name), dict[str, Any]()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        if not args.only_kills:
            tables = {
                f"Time to end, --timeout {TIMEOUT}": {"seconds": endings(folder)},
                "Resumed on other devices": {"value": {"largest difference": resharded(folder)}},
                "Watchdog": {"value": watchdog_cost(4000 if args.quick else 100_000)},
            }
        tables["Signals"] = {x: kills(folder, 2 if args.quick else n, x) for x, n in counts.items()}
    driver.report("faults", args.out, tables)


if __name__ == "__main__":
    main()
