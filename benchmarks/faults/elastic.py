"""The elastic drill: three hosts, of which two are lost and come back at random. It needs root."""

import contextlib
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import driver, hosts

JOB = Path(__file__).with_name("elastic_job.py")
LOSSES = ("killed", "power cut", "frozen", "cable pulled", "SIGTERM")


class Drill:
    """`prefixes` put a command on each host. `plug` connects or cuts one."""

    def __init__(
        self,
        folder: Path,
        prefixes: Sequence[Sequence[str]],
        plug: Callable[[int, bool], None],
        *options: Any,
    ) -> None:
        self.folder, self._prefixes, self._plug, self._options = folder, prefixes, plug, options
        self.launchers: dict[int, subprocess.Popen[bytes]] = {}
        self.lost: dict[int, str] = {}
        self._started: list[subprocess.Popen[bytes]] = []
        self._seen = 0

    def start(self, node: int) -> None:
        command = [*self._prefixes[node], sys.executable, "-m", "dpjax", "run", *self._options]
        command += ["--node-rank", node, JOB, self.folder / "run"]
        with (self.folder / f"{node}.log").open("a") as log:
            launcher = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        self.launchers[node] = launcher
        self._started.append(launcher)

    def output(self, node: int = 0) -> str:
        return (self.folder / f"{node}.log").read_text()

    def await_training(self) -> None:
        """Until a step has finished on the nodes that are there now."""
        deadline, wanted = time.monotonic() + 120, len(self.launchers) - len(self.lost)
        while not re.search(f"training on {wanted} ", self.output()[self._seen :]):
            self.require(time.monotonic() < deadline, f"did not train on {wanted} nodes")
            self.require(self.launchers[0].poll() is None, "ended")
            time.sleep(0.02)

    def lose(self, node: int, how: str) -> None:
        self._seen, self.lost[node] = len(self.output()), how
        if how in ("power cut", "cable pulled"):
            self._plug(node, False)
        if how == "SIGTERM":
            self.launchers[node].terminate()
        elif how != "cable pulled":
            self._signal(
                self.launchers[node], signal.SIGSTOP if how == "frozen" else signal.SIGKILL
            )

    def bring_back(self, node: int) -> None:
        self._seen, how = len(self.output()), self.lost.pop(node)
        self._plug(node, True)
        if how == "frozen":
            self._signal(self.launchers[node], signal.SIGCONT)
        elif how != "cable pulled":
            self.launchers[node].wait(60)
            self.start(node)

    def finish(self) -> dict[str, Any]:
        """Ends the job at an epoch's end, and compares it with one device's undisturbed run."""
        (self.folder / "run.stop").touch()
        for node, launcher in self.launchers.items():
            self.require(node in self.lost or launcher.wait(60) == 0, f"failed on node {node}")
        commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
        self.require(not any(str(self.folder / "run") in x for x in commands), "left processes")
        ours = np.load(self.folder / "run.npz")
        epochs = int(ours["epochs"])
        self.require((ours["uses"] == epochs).all() and ours["spread"] <= 1, "misused examples")
        alone = [sys.executable, "-m", "dpjax", "run", JOB, self.folder / "alone", str(epochs)]
        subprocess.run(alone, check=True, capture_output=True)
        theirs = np.load(self.folder / "alone.npz")["params"]
        difference = float(np.abs(ours["params"] - theirs).max())
        self.require(difference < 1e-5, f"ended {difference} from one device's parameters")
        return {"epochs": epochs, "largest difference": difference, "largest": float(theirs.max())}

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            logs = "\n".join(f"node {n}:\n{self.output(n)[-2500:]}" for n in self.launchers)
            raise AssertionError(f"{logs}\nThe job {problem}.")

    def close(self) -> None:
        for launcher in self._started:
            self._signal(launcher, signal.SIGKILL)
            launcher.wait()

    def _signal(self, launcher: subprocess.Popen[bytes], number: int) -> None:
        """To the whole node."""
        if launcher.poll() is None:
            for process in [launcher, *psutil.Process(launcher.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)


def run(folder: Path, events: int, seed: int) -> dict[str, Any]:
    rng, seconds = random.Random(seed), defaultdict(list)
    options = "--nodes", "1:3", "--coordinator", f"{hosts.ADDRESSES[0]}:29400"
    with (
        hosts.three_hosts() as network,
        contextlib.closing(Drill(folder, *network, *options)) as job,
    ):
        for node in range(3):
            job.start(node)
        job.await_training()
        losses: list[str] = []
        for _ in range(events):
            time.sleep(rng.uniform(0, 3))
            node, start = rng.choice([1, 2]), time.monotonic()
            if node in job.lost:
                job.bring_back(node)
                event = "came back"
            else:
                losses = losses or rng.sample(LOSSES, len(LOSSES))
                job.lose(node, event := losses.pop())
            job.await_training()
            seconds[event].append(time.monotonic() - start)
            print(f"node {node} {event}: {seconds[event][-1]:.1f} s", flush=True)
        for node in list(job.lost):
            job.bring_back(node)
            job.await_training()
        result = job.finish()
    columns = {"times": len, "least": min, "most": max}
    table = {name: {event: f(x) for event, x in seconds.items()} for name, f in columns.items()}
    return {"Seconds until a step has finished again": table, "Result": {"value": result}}


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        driver.report("elastic", args.out, run(Path(folder), 4 if args.quick else 20, args.seed))


if __name__ == "__main__":
    main()
