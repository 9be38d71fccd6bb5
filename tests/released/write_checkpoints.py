"""Writes `checkpoints/`. Run it with the released package, never with the current one.

Unpack commit 07e4b7a, copy this folder into its `tests`, and run there, on the oldest supported
JAX, so that every supported one reads the result:

    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python -m tests.released.write_checkpoints

`NAME.zip` is a run's directory after two steps. `NAME.npz` has the state after the second and the
third step of the undisturbed run, and the third loss.
"""

import tempfile
import zipfile
from pathlib import Path

import numpy as np

import dpjax
from tests.released import runs


def write(name, scratch):
    state, step = runs.start(name, 4, seed=7)
    for number in (1, 2):
        state, _ = step(state, runs.batch(number))
    run = scratch / "run"
    dpjax.Checkpoints(run).save(state)
    with zipfile.ZipFile(runs.FOLDER / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(filter(Path.is_file, run.rglob("*"))):
            archive.write(path, path.relative_to(run))
    third, metrics = step(state, runs.batch(3))
    recorded = {
        f"{number}:{leaf}": x
        for number, each in ((2, state), (3, third))
        for leaf, x in runs.values(name, each, scratch / str(number)).items()
    }
    np.savez_compressed(runs.FOLDER / f"{name}.npz", loss=metrics["loss"], **recorded)


if __name__ == "__main__":
    print("Writing with", dpjax.__file__)
    runs.FOLDER.mkdir(exist_ok=True)
    for name in runs.RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
