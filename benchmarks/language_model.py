"""Trains the language model example on 1 device and on 2 processes of 2, and plots both.

python -m benchmarks.language_model [the example's flags]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
JOBS = {"1 device": (1, 1), "2 processes of 2 devices": (2, 2)}
COLOURS = {"bfloat16": "tab:purple", "float32": "tab:green"}


def train(processes: int, devices: int, dtype: str) -> np.ndarray:
    """The loss of each step. The example prints its perplexities."""
    print(f"{dtype}, -n {processes} --devices-per-process {devices}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = ["-n", str(processes), "--devices-per-process", str(devices)]
        flags = [*sys.argv[1:], "--dtype", dtype, "--losses", f"{folder}/losses"]
        script = ROOT / "examples/language_model.py"
        subprocess.run([sys.executable, "-m", "dpjax", "run", *job, script, *flags], check=True)
        return np.loadtxt(f"{folder}/losses")[:, 1]


def plot(losses: dict[str, list[np.ndarray]]) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    steps = np.arange(len(losses["bfloat16"][0])) + 1
    for name, curve, width in zip(JOBS, losses["bfloat16"], (3, 0.8), strict=True):
        curves.plot(steps, curve, linewidth=width, label=name)
    curves.set(xlabel="step", title="Training loss in bfloat16, nats per token")
    for dtype, (one, four) in losses.items():
        gaps.plot(steps, abs(one - four), ".", markersize=3, color=COLOURS[dtype], label=dtype)
    gaps.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    gaps.set(xlabel="step", title="Difference between the two", ylim=(-5e-8, 1))
    curves.legend()
    gaps.legend(ncols=2)
    return figure


def main() -> None:
    losses = {dtype: [train(*job, dtype) for job in JOBS.values()] for dtype in COLOURS}
    for dtype, (one, four) in losses.items():
        print(f"{dtype}: the losses differ by at most {abs(one - four).max():.1e}")
    (ROOT / "docs/figures").mkdir(exist_ok=True)
    plot(losses).savefig(ROOT / "docs/figures/language-model.png", dpi=110)


if __name__ == "__main__":
    main()
