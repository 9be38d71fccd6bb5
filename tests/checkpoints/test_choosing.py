"""Choosing a checkpoint, loading its parameters, frozen leaves, and whose a directory is."""

import dataclasses
import os
import re
import shutil
import sys
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import dpjax
from dpjax._checkpoints import loading
from tests.checkpoints.test_checkpoints import assert_same, flip_a_bit, fresh
from tests.jobs import ROOT, finish, start
from tests.oracle import assert_close, mesh_of, normal

everywhere = pytest.mark.everywhere


@pytest.fixture
def folder(tmp_path):
    return dpjax.host.broadcast_object(tmp_path / "run")


def state_of(params, step=0, seed=0, optimizer=None, devices=4, **options):
    optimizer = optimizer or optax.sgd(1)
    init, _ = dpjax.make_train_step(None, optimizer, mesh=mesh_of(devices), **options)
    state = init(params, seed=seed)
    return dataclasses.replace(state, step=state.step + step)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize(("best", "kept"), [("max", 2), ("min", 3)])
def test_the_best_is_kept_also_after_a_restart(folder, best, kept):
    with dpjax.Checkpoints(folder, keep=1, best=best) as checkpoints:
        for step, score in enumerate([np.nan, 0.5, jnp.float32(0.75), 0.1, 0.75]):
            checkpoints.save(state_of(float(step), step))
            checkpoints.save(state_of(float(step), step), score=score)
        assert checkpoints.steps() == [kept, 4]
    with dpjax.Checkpoints(folder, keep=1) as checkpoints:
        assert checkpoints.restore(state_of(0.0)).params == 4
        checkpoints.save(state_of(5.0, 5))
    assert checkpoints.steps() == [kept, 5]
    assert checkpoints.restore(state_of(0.0), step="best").params == kept
    assert dpjax.load_params(folder, 0.0, step="best") == kept


@pytest.mark.slow
@everywhere
def test_any_step_with_its_extra(folder):
    with dpjax.Checkpoints(folder, keep=None) as checkpoints:
        for step in range(5):
            checkpoints.extra["seen"] = {"loss": np.float32(step), "pair": ("é", None)}
            checkpoints.save(state_of(float(step), step))
    again = dpjax.Checkpoints(folder)
    again.extra["default"] = 1
    assert again.steps() == list(range(5))
    assert again.restore(state_of(0.0), step=np.int32(1)).params == 1
    assert again.extra == {"default": 1, "seen": {"loss": 1.0, "pair": ["é", None]}}
    for call, words in [
        (lambda: again.restore(state_of(0.0), step=9), r"no step 9. Its steps are \[0, 1"),
        (lambda: again.restore(state_of(0.0), step="best"), "no best checkpoint"),
        (lambda: again.restore(state_of(0.0), step="last"), "step='last' is not valid"),
        (lambda: again.save(state_of(0.0, 2)), "branch off"),
        (lambda: again.save(state_of(0.0, 9), score=np.ones(2)), "one number"),
        (lambda: [again.extra.update(x={1: 2}), again.save(state_of(0.0, 9))], r"extra\['x'\]"),
        (lambda: dpjax.Checkpoints(folder, best="highest"), "'min' or 'max'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert again.steps() == list(range(5))


@pytest.mark.slow
@everywhere
def test_damaged_checkpoints_are_moved_aside_unless_all_are(folder):
    def state(step):
        return state_of(normal(step, 10**5), step, shard_params=True)

    def damage(how):
        dpjax.host.barrier()
        if dpjax.init().is_main:
            how()
        dpjax.host.barrier()

    checkpoints = dpjax.Checkpoints(folder)
    for step in (1, 2, 3):
        checkpoints.save(state(step))
    damage(lambda: [flip_a_bit(folder / "2"), (folder / "3/manifest/metadata").write_text("{")])
    with pytest.warns(UserWarning, match=r"\.damaged, and step 1 is restored") as warned:
        restored = checkpoints.restore(state(0), skip_damaged=True)
    assert len(warned) == 2 and jnp.array_equal(restored.params, state(1).params)
    checkpoints.save(state(2))
    damage(lambda: [flip_a_bit(folder / name) for name in "12"])
    with pytest.raises(ValueError, match="no checkpoint in .* can be read"):
        checkpoints.restore(state(0), skip_damaged=True)
    assert sorted(os.listdir(folder)) == ["1", "2", "2.damaged", "3.damaged"]


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("options", [{"shard_params": True}, {"shard_params": 2}, {}], ids=str)
def test_a_state_of_shapes_gets_the_layout_of_its_init(folder, options):
    params = {"w": normal(0, 8, 8), "odd": normal(1, 3, 7)}
    init, step = dpjax.make_train_step(
        lambda p, x: p["w"].sum() * x + p["odd"].sum(), optax.adam(1), mesh=mesh_of(4), **options
    )
    shapes, checkpoints = jax.eval_shape(lambda: init(params)), dpjax.Checkpoints(folder)
    with pytest.raises(ValueError, match="holds only shapes"):
        checkpoints.restore(shapes)
    checkpoints.save(state := step(init(params), np.ones(4))[0])
    restored = checkpoints.restore(shapes)
    for x, y in zip(*map(jax.tree.leaves, (restored, state)), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim) and jnp.array_equal(x, y)
    assert step(restored, np.ones(4))[0].step == 2


def test_the_first_state_is_freed_before_the_checkpoint_is_read(folder, monkeypatch):
    def watched():
        state = state_of(np.ones(8))
        references.append(weakref.ref(state.params))
        return state

    def read(*args):
        assert references.pop()() is None
        return original(*args)

    references, original = [], loading.read_arrays
    monkeypatch.setattr(loading, "read_arrays", read)
    checkpoints = dpjax.Checkpoints(folder)
    checkpoints.save(state_of(np.ones(8), 1))
    restored = checkpoints.restore(watched())
    assert restored.step == 1 and not references


@pytest.mark.slow
@everywhere
def test_parameters_alone(folder):
    params = {"body": normal(0, 8, 4), "head": normal(1, 4, 3)}
    with pytest.raises(ValueError, match="holds no checkpoint"):
        dpjax.load_params(folder, params)
    dpjax.Checkpoints(folder).save(state_of(params, optimizer=optax.adam(1), shard_params=True))
    zeros = jax.tree.map(np.zeros_like, params)
    for like in (zeros, jax.device_put(zeros), jax.eval_shape(lambda: zeros)):
        assert_close(dpjax.load_params(folder, like), params, 0)
    columns = jax.NamedSharding(mesh_of(4), jax.P(None, "data"))
    like = zeros | {"body": jax.ShapeDtypeStruct((8, 4), jnp.bfloat16, sharding=columns)}
    body = dpjax.load_params(folder, like)["body"]
    assert body.sharding == columns and jnp.array_equal(body, params["body"].astype(jnp.bfloat16))

    new = zeros | {"head": np.ones((4, 5)), "more": np.ones(2)}
    with pytest.warns(UserWarning, match=r"(?s)head: float32\[4, 3\] in.*more: absent"):
        assert_close(
            dpjax.load_params(folder, new, strict=False), new | {"body": params["body"]}, 0
        )
    for like, strict, words in [
        (new, True, "strict=False"),
        ({"body": zeros["body"]}, True, "head: .* absent here"),
        ({"params": zeros}, False, "No leaf matches"),
        (jax.eval_shape(lambda: new), False, "need values"),
    ]:
        with pytest.raises(ValueError, match=words):
            dpjax.load_params(folder, like, strict=strict)


def tuned(step, sign=1, rows=256):
    """tests/fixtures/format2-frozen is `tuned(7, rows=4)`."""
    base = sign * np.sin(np.arange(rows * 256.0)).reshape(rows, 256)
    params = {"dense": {"base": base, "kernel": np.full((2, 3), step / 2)}}
    return state_of(params, step, optimizer=optax.adam(1), trainable="*/kernel")


@pytest.mark.slow
@everywhere
def test_frozen_leaves_are_written_once_and_stay_while_needed(folder):
    def files():
        dpjax.host.barrier()
        found = {x: x.stat().st_mtime_ns for x in (folder / "frozen").rglob("*")}
        dpjax.host.barrier()
        return found

    dpjax.Checkpoints(folder, keep=2).save(tuned(1))
    first = files()
    with dpjax.Checkpoints(folder, keep=2) as checkpoints:
        checkpoints.restore(tuned(0))
        checkpoints.save(tuned(2))
    assert files() == first
    assert sum(x.stat().st_size for x in (folder / "2").rglob("*") if x.is_file()) < 30_000
    checkpoints.save(tuned(3, sign=-1))  # Its checksum is the same.
    assert first.keys() < files().keys()
    for step, sign in [(2, 1), (3, -1)]:
        assert_same(checkpoints.restore(tuned(0, sign=0), step=step), tuned(step, sign))
    checkpoints.save(tuned(4, sign=-1))
    assert files() and not first.keys() & files().keys()
    assert_close(dpjax.load_params(folder, tuned(0, sign=0).params), tuned(4, -1).params, 0)


@pytest.mark.slow
def test_the_stored_checkpoint_with_frozen_leaves_opens_also_with_plain_orbax():
    run = ROOT / "tests/fixtures/format2-frozen"
    assert_same(dpjax.Checkpoints(run).restore(tuned(0, 0, rows=4)), tuned(7, rows=4))
    page = (ROOT / "docs/checkpoints.md").read_text()
    recipe = re.search(r"# Plain Orbax.*?(?=```)", page, re.S)[0]
    for name, expected in [("format1", "['kernel']"), ("format2-frozen", "['base', 'kernel']")]:
        code = recipe.replace("runs/first/4", f"{name}/7") + "print(sorted(params['dense']))"
        assert finish(start(sys.executable, "-c", code, cwd=run.parent))[1].endswith(
            f"{expected}\n"
        )


@pytest.mark.slow
def test_a_directory_of_format_1_takes_new_saves(folder):
    shutil.copytree(ROOT / "tests/fixtures/format1", folder)
    checkpoints = dpjax.Checkpoints(folder, keep=2, best="max")
    checkpoints.save(dataclasses.replace(checkpoints.restore(fresh()), step=np.int32(8)), score=1)
    assert_same(checkpoints.restore(fresh(), step=7), fresh(1.5, 7))
    assert_same(dpjax.load_params(folder, fresh().params, step=7), fresh(1.5).params)
    checkpoints.save(fresh(1.5, 9))
    assert checkpoints.steps() == [8, 9]


@pytest.mark.slow
@everywhere
def test_another_runs_checkpoints_are_not_removed(folder):
    with dpjax.Checkpoints(folder) as first:
        for step in (2, 4):
            first.save(state_of(np.ones(3), step))
    for other, words in [
        (state_of(np.ones(4), 5), r"params: float32\[3\] there"),
        (state_of(np.ones(3), 5, seed=1), "the seed"),
        (state_of(np.ones(3), 5, optimizer=optax.adam(1)), "opt_state"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)step 4 of another run.*{words}"):
            dpjax.Checkpoints(folder, keep=1).save(other)
    assert dpjax.Checkpoints(folder).steps() == [2, 4]
    resumed = dpjax.Checkpoints(folder, keep=1)
    resumed.restore(state_of(np.zeros(3)))
    resumed.save(state_of(np.ones(3), 5, optimizer=optax.adam(1)))
    assert dpjax.Checkpoints(folder).steps() == [5]


@everywhere
def test_a_run_that_did_not_resume_removes_only_its_own(folder):
    dpjax.Checkpoints(folder, best="min").save(state_of(2.0, 2), score=0)
    with pytest.warns(UserWarning, match="will never remove them"):
        dpjax.Checkpoints(folder, keep=1, best="min").save(state_of(5.0, 5), score=1)
    resumed = dpjax.Checkpoints(folder, keep=1)
    assert resumed.restore(state_of(0.0), step="best").params == 5
    for step in (6, 7):
        resumed.save(state_of(0.0, step))
    assert resumed.steps() == [2, 5, 7]


def test_a_damaged_manifest_may_be_the_best_ones(folder):
    checkpoints = dpjax.Checkpoints(folder, best="min")
    for step in (1, 2):
        checkpoints.save(state_of(0.0, step), score=step)
    (folder / "1/manifest/metadata").write_text("{")
    with pytest.raises(ValueError, match="1 is damaged"):
        checkpoints.restore(state_of(0.0), step="best")
    with pytest.warns(UserWarning, match="step 2 is restored"):
        checkpoints.restore(state_of(0.0), step="best", skip_damaged=True)


@everywhere
@pytest.mark.several
def test_a_copy_for_each_host_restores_and_cannot_be_saved_in(tmp_path):
    own = tmp_path / str(dpjax.init().rank)
    shutil.copytree(ROOT / "tests/fixtures/format1", own)
    with pytest.warns(UserWarning, match="do not share one directory"):
        checkpoints = dpjax.Checkpoints(own)
    assert_same(checkpoints.restore(fresh()), fresh(1.5, 7))
    with pytest.raises(ValueError, match="do not share one directory"):
        checkpoints.save(fresh(1.5, 8))


@pytest.mark.slow
@everywhere
def test_every_dtype(folder):
    names = [x for x in vars(ml_dtypes) if re.match(r"(u?int|b?float)\d", x) and hasattr(jnp, x)]
    if jax.__version__ == "0.12.1":  # It has the name, and cannot put such an array on a device.
        names = [name for name in names if name != "float8_e5m3fnu"]
    params = {"w": 1.0}
    for name in [*names, "float16", "complex64", "int8", "uint16", "bool"]:
        # XLA's CPU has no 6-bit floats and no 1-bit integers.
        if not re.match("float6|u?int1$", name):
            params[name] = np.array([[1, 0, 1], [1, 1, 0]]).astype(getattr(jnp, name))
    dpjax.Checkpoints(folder).save(state_of(params, trainable="w"))
    like = state_of(jax.tree.map(np.ones_like, params), trainable="w")
    restored = dpjax.Checkpoints(folder).restore(like).params
    assert len(params) > 15
    for name, x in params.items():
        assert np.asarray(restored[name]).tobytes() == np.asarray(x, restored[name].dtype).tobytes()


@everywhere
def test_replicas_that_differ_are_named_and_restorable(folder):
    state, devices = state_of(np.ones(64)), mesh_of(4).local_devices
    last = mesh_of(4).devices[-1]
    copies = [jax.device_put(np.float32(np.ones(64) + 2e-7 * (d == last)), d) for d in devices]
    params = jax.make_array_from_single_device_arrays((64,), state.params.sharding, copies)
    with pytest.warns(UserWarning, match="(?s)differ between devices.*params"):
        dpjax.Checkpoints(folder).save(dataclasses.replace(state, params=params))
    assert_close(dpjax.Checkpoints(folder).restore(state).params, np.ones(64), 1e-6)


@pytest.mark.parametrize("path", ["s3://bucket/run", "s3:/bucket/run", "az://a", "gs://", " "])
def test_other_stores_are_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is not valid"):
        dpjax.Checkpoints(path)
    assert not os.listdir()
