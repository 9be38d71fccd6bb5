"""Runs that the release saved after two steps on four devices go on as they would have there."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest

import dpjax
from tests.released import runs

start = functools.cache(runs.start)
UNUSED = "params['_overwrite_with_gradient']['history']"  # Its third value has a test of its own.


def recorded(name, step):
    with np.load(runs.FOLDER / f"{name}.npz") as file:
        return {key[2:]: file[key] for key in file if key.startswith(f"{step}:")}


def differing(actual, expected, tolerance=0.0):
    """The leaves that differ, with by how much."""
    kinds = [{k: (x.dtype, x.shape) for k, x in side.items()} for side in (actual, expected)]
    assert kinds[0] == kinds[1]
    errors = {k: np.abs(actual[k].astype(float) - x).max().item() for k, x in expected.items()}
    return {k: error for k, error in errors.items() if not error <= tolerance}


def restored(name, devices, folder):
    fresh, step = start(name, devices)
    shutil.unpack_archive(runs.FOLDER / f"{name}.zip", folder)
    return dpjax.Checkpoints(folder).restore(fresh), step


@pytest.mark.parametrize("devices", [4, 3])
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_resumes(name, devices, tmp_path):
    def values(state, label):
        return runs.values(name, state, tmp_path / label)

    state, step = restored(name, devices, tmp_path / "run")
    assert not differing(values(state, "second"), recorded(name, 2))
    checkpoints = dpjax.Checkpoints(tmp_path / "run")
    checkpoints.save(state)  # As after a preemption at once: the same state under the same step.

    state, metrics = step(state, runs.batch(3))
    third = values(state, "third")
    checkpoints.save(state)
    again = checkpoints.restore(start(name, devices)[0])
    assert not differing(values(again, "again"), third)
    # What is not public survives too, or the next steps would differ.
    fourth, repeated = (step(each, runs.batch(4))[0] for each in (state, again))
    assert not differing(values(repeated, "repeated"), values(fourth, "fourth"))

    with np.load(runs.FOLDER / f"{name}.npz") as file:
        assert float(metrics["loss"]) == pytest.approx(file["loss"], rel=1e-5)
    assert not differing(third, recorded(name, 3), 2e-5).keys() - {UNUSED}


@pytest.mark.slow
def test_an_unused_leaf_under_overwrite_with_gradient_keeps_its_value(tmp_path):
    name = "powersgd_overwrite"
    state, step = restored(name, 4, tmp_path)
    third = runs.values(name, step(state, runs.batch(3))[0], None)
    np.testing.assert_array_equal(third[UNUSED], recorded(name, 3)[UNUSED])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["powersgd", "powersgd_overwrite"])
def test_the_third_step_depends_on_what_powersgd_carries(name, tmp_path):
    state, step = restored(name, 4, tmp_path)
    state = dataclasses.replace(state, compression=start(name, 4)[0].compression)
    third = runs.values(name, step(state, runs.batch(3))[0], None)
    assert differing(third, recorded(name, 3), 1e-3).keys() - {UNUSED}


def test_a_sharded_run_resumes_unsharded(tmp_path):
    shutil.unpack_archive(runs.FOLDER / "sharded.zip", tmp_path)
    state = dpjax.Checkpoints(tmp_path).restore(runs.unsharded())
    assert not differing(runs.values("plain", state, None), recorded("sharded", 2))
