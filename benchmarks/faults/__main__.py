"""The fault drill: kills, freezes and resumes real jobs. Two hosts need root."""

import contextlib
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

STEPS, TIMEOUT = 300, 10


class Run:
    """One launcher, with its output in a file."""

    def __init__(
        self,
        folder: Path,
        name: str,
        *options: Any,
        steps: int = STEPS,
        prefix: Sequence[str] = (),
        **env: str,
    ) -> None:
        self.directory, self.log = folder / name, folder / f"{name}-{time.time_ns()}.log"
        script = [Path(__file__).with_name("training_job.py"), self.directory, steps]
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

    def finish(self, success: bool = True) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.launcher.wait(120)
        self.require(self.launcher.returncode is not None, "hung")
        self.require((self.launcher.returncode == 0) == success, "ended with the wrong status")
        return self.log.read_text()

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.launcher.kill()
            raise SystemExit(f"{self.log.read_text()[-5000:]}\nThe job {problem}.")


def digest(output: str) -> str:
    return re.findall(r"digest (\w+)", output)[-1]


def kills(folder: Path, count: int) -> dict[str, Any]:
    expected, rng = digest(Run(folder, "undisturbed", "-n", 2).finish()), random.Random(0)
    done = in_saves = in_start = runs = 0
    while done < count:
        runs += 1
        run = Run(folder, f"killed{runs}", "-n", 2, "--max-restarts", count)
        launcher, seen = psutil.Process(run.launcher.pid), set()
        while done < count and run.launcher.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers = [p for p in launcher.children() if "dpjax._launch.worker" in p.cmdline()]
                if len(workers) < 2 or seen & set(workers):
                    time.sleep(0.05)
                    continue
                seen |= set(workers)
                # One kill in ten comes while starting, the others at any moment of training.
                starting = rng.random() < 0.1
                while not starting and f"training {workers[0].pid}\n" not in run.log.read_text():
                    run.require(time.time() < workers[0].create_time() + 120, "hung")
                    time.sleep(0.02)
                time.sleep(rng.uniform(0, 3))
                saving = any(run.directory.glob("*tmp*"))
                rng.choice(workers).kill()
                done, in_saves, in_start = (
                    done + 1,
                    in_saves + (saving and not starting),
                    in_start + starting,
                )
        run.require(digest(run.finish()) == expected, "ended with other parameters")
        orphans = [
            p
            for p in psutil.process_iter(["cmdline"])
            if str(run.directory) in (p.info["cmdline"] or ())
        ]
        run.require(not orphans, "left processes behind")
    return {
        "kills": done,
        "during a save": in_saves,
        "while starting": in_start,
        "runs, all bit-identical": runs,
    }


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
            options = {"steps": 10**6}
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
    Run(folder, "one", KEEP="1", steps=100).finish()
    Run(folder, "moved", "-n", 2, "--devices-per-process", 2, KEEP="1", steps=50).finish()
    Run(folder, "moved", "--devices-per-process", 3, KEEP="1", steps=100).finish()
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
    args = driver.arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        tables = {
            f"Time to end, --timeout {TIMEOUT}": {"seconds": endings(folder)},
            "Resumed on other devices": {"value": {"largest difference": resharded(folder)}},
            "Watchdog": {"value": watchdog_cost(4000 if args.quick else 100_000)},
            "Kills": {"count": kills(folder, 4 if args.quick else 50)},
        }
    driver.report("faults", args.out, tables)


if __name__ == "__main__":
    main()
