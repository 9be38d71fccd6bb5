"""Runs every benchmark, one at a time, and draws the plots."""

import os
import shutil
import subprocess
import sys

from benchmarks.harness import driver
from dpjax._launch.visible_gpus import has_cuda_plugin

COMPILED_FOR_GPUS = [
    f"gpu.{name}"
    for name in (
        "schedules",
        "in_flight",
        "layouts",
        "fitting",
        "xla_estimate",
        "scaling",
        "sharded",
        "compiling",
        "checkpoints",
    )
]
COMPILED_FOR_GPUS += ["pretrained.llama"]
AS_ROOT = ["step.links", "faults", "faults.elastic", "faults.slurm"]
NAMES = [
    "step",
    "step.first_steps",
    "step.links",
    "step.buckets",
    "step.ablations",
    "step.compiling",
    "convergence.accuracy",
    *COMPILED_FOR_GPUS,
    "gather",
    "gather.plans",
    "sparse",
    "sharded",
    "sharded.resident",
    "losses",
    "checkpoints",
    "fine_tuning",
    "pretrained",
    "faults",
    "faults.elastic",
    "faults.slurm",
    "faults.slow_loaders",
    "plots",  # They read the others' results.
]


def main() -> None:
    driver.arguments(__doc__).parse_args()
    lacking = {} if has_cuda_plugin() else dict.fromkeys(COMPILED_FOR_GPUS, "dpjax[explain]")
    lacking |= dict.fromkeys(AS_ROOT, "root") if os.geteuid() else {}
    lacking |= {} if shutil.which("slurmd") else {"faults.slurm": "Slurm"}
    failed = []
    for name in NAMES:
        print(
            f"\n# {name}" + (f": left out, as it needs {lacking[name]}" if name in lacking else "")
        )
        sys.stdout.flush()
        command = [sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]]
        if name not in lacking and subprocess.call(command):
            failed.append(name)
    if failed:
        raise SystemExit(f"these benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
