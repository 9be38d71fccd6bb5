"""Preempts `examples/train.sbatch` under a real Slurm, with four tasks. It needs root."""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import driver

_INSIDE = "DPJAX_BENCHMARK_IN_SLURM"


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout


def wait_until(condition: Callable[[], object], log: Path) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"{output('cat', log)}\nThe job hung.")
        time.sleep(0.1)


def preempt(script: Path, log: Path, delay: float) -> str:
    """How one run ended. Slurm holds a requeued job for minutes, so the next is a new one."""
    options = ["--parsable", "--nodes=1", "--ntasks-per-node=4", "--cpus-per-task=1", "-o", log]
    training = [Path(__file__).with_name("elastic_job.py"), script.with_name("run")]
    job = output("sbatch", *options, script, *training).strip()
    wait_until(lambda: "training on 4" in output("cat", log), log)
    time.sleep(delay)
    output("scancel", "--batch", "--signal=TERM", job)  # As --signal=B:TERM does.
    wait_until(lambda: "RUNNING" not in output("scontrol", "show", "job", job), log)
    is_requeued = "Restarts=1" in output("scontrol", "show", "job", job)
    output("scancel", job)
    status = re.findall(r"ended with status (\d+)", log.read_text())
    saved = "saved" if "SIGTERM: saved step" in log.read_text() else "not saved"
    return f"{saved}, status {''.join(status)}, {'requeued' if is_requeued else 'not requeued'}"


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    if _INSIDE not in os.environ:
        with tempfile.TemporaryDirectory() as name:
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            slurm = ["sh", str(driver.ROOT / "benchmarks/harness/with_slurm.sh"), name]
            command = [*slurm, sys.executable, *sys.orig_argv[1:]]
            sys.exit(subprocess.call(command, env=os.environ | {_INSIDE: name, "PATH": path}))
    folder, rng = Path(os.environ[_INSIDE]), random.Random(0)
    # The shipped file, less the GPUs that this node lacks.
    text = (driver.ROOT / "examples/train.sbatch").read_text().replace("#SBATCH --gpus", "# --gpus")
    script = folder / "train.sbatch"
    script.write_text(text)
    runs = range(2 if args.quick else 20)
    endings = Counter(preempt(script, folder / f"{n}.log", rng.uniform(0, 2)) for n in runs)
    driver.report("slurm", args.out, {"Ending": {"preemptions": endings}})


if __name__ == "__main__":
    main()
