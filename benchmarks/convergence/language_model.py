"""Trains the language model example on 1 device and on 2 processes of 2, and plots both.

python -m benchmarks.convergence.language_model
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]


def train(processes: int, devices: int, dtype: str) -> np.ndarray:
    """The loss of each step. The example prints its perplexities."""
    job = ["-n", str(processes), "--devices-per-process", str(devices)]
    flags = ["--dtype", dtype]
    print(*job, *flags, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        script = [f"{ROOT}/examples/language_model.py", *flags, "--losses", f"{folder}/losses"]
        subprocess.run([sys.executable, "-m", "dpjax", "run", *job, *script], check=True)
        return np.loadtxt(f"{folder}/losses")[:, 1]


def plot(one: np.ndarray, four: np.ndarray, differences: dict[str, np.ndarray]) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = np.arange(len(one)) + 1
    left.plot(steps, one, linewidth=3, label="1 device")
    left.plot(steps, four, linewidth=0.8, label="2 processes of 2 devices")
    left.set(xlabel="step", title="Training loss in bfloat16, nats per token")
    left.legend()
    for (name, gap), colour in zip(differences.items(), ("C4", "C2"), strict=True):
        right.plot(steps, gap, ".", markersize=3, color=colour, label=name)
    right.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
    right.set(xlabel="step", title="Difference from 1 device", ylim=(-5e-8, 10))
    right.legend(loc="upper left", fontsize="small", markerscale=3)
    return figure


def main() -> None:
    one, four, single = train(1, 1, "bfloat16"), train(2, 2, "bfloat16"), train(1, 1, "float32")
    others = {
        "2 processes, bfloat16": four - one,
        "2 processes, float32": train(2, 2, "float32") - single,
    }
    differences = {name: abs(gap) for name, gap in others.items()}
    for name, gap in differences.items():
        print(f"{name}: at most {gap[:100].max():.1e} in 100 steps, and {gap.max():.1e} in all")
    (ROOT / "docs/figures").mkdir(exist_ok=True)
    plot(one, four, differences).savefig(ROOT / "docs/figures/language-model.png", dpi=110)


if __name__ == "__main__":
    main()
