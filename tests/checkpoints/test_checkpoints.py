import dataclasses
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._runtime.preemption import preemption
from tests.jobs import DPJAX, ROOT, finish, run, start, succeed
from tests.oracle import assert_close, mesh_of, normal

everywhere = pytest.mark.everywhere
TRAIN = ROOT / "tests/scripts/train.py"


@pytest.fixture
def folder(tmp_path):
    return dpjax.host.broadcast_object(tmp_path / "a run")


def fresh(value=0.0, step=0, devices=4, width=3, **options):
    """A state with every kind of leaf. tests/fixtures/format1 is `fresh(1.5, 7)`."""
    params = {"dense": {"kernel": np.full((2, width), value)}, "list": [jnp.bfloat16(value), None]}
    params |= {"empty": np.zeros(0), "complex": np.complex64([value * 1j])}
    rest = {"key": jax.random.key(int(value)), "flag": value > 0, 3: np.uint8([value])}
    rest = {str(name): x for name, x in rest.items()}
    init, _ = dpjax.make_train_step(None, optax.adam(1), mesh=mesh_of(devices), **options)
    state = init(params, model_state=rest, seed=int(value))
    opt_state = jax.tree.map(lambda x: x + step, state.opt_state)
    return dataclasses.replace(state, step=state.step + step, opt_state=opt_state)


def assert_same(a, b):
    def plain(x):
        return np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x)

    assert jax.tree.map(lambda x: x.dtype, a) == jax.tree.map(lambda x: x.dtype, b)
    assert_close(*jax.tree.map(plain, (a, b)), 0)


@everywhere
def test_everything_comes_back_and_the_last_three_remain(folder):
    with dpjax.Checkpoints(folder) as checkpoints:
        state = fresh()
        assert_same(checkpoints.restore(state), state)
        for step in (1, 2, 3, 4, 5, 5):
            checkpoints.save(fresh(1.5, step))
    dpjax.host.barrier()
    assert sorted(os.listdir(folder)) == ["3", "4", "5"]
    restored = dpjax.Checkpoints(folder).restore(fresh(devices=2))
    assert_same(restored, fresh(1.5, 5))
    assert restored.params["complex"].sharding.mesh == mesh_of(2)


def test_the_stored_format_1_checkpoint_opens():
    assert_same(dpjax.Checkpoints(ROOT / "tests/fixtures/format1").restore(fresh()), fresh(1.5, 7))


def with_error_feedback(value):
    """tests/fixtures/format2 is `with_error_feedback(1.5)`."""
    options = {"mesh": mesh_of(2), "compression": dpjax.PowerSGD(1)}
    init, _ = dpjax.make_train_step(None, optax.sgd(1), **options)
    state = init({"dense": [np.zeros((4, 5)), np.zeros(2)]})

    def filled(x):
        return 0 * x + value * np.arange(x.size).reshape(x.shape)

    params, compression = jax.tree.map(filled, (state.params, state.compression))
    return dataclasses.replace(state, params=params, compression=compression)


def test_the_stored_format_2_checkpoint_opens():
    restored = dpjax.Checkpoints(ROOT / "tests/fixtures/format2").restore(with_error_feedback(0))
    assert_same(restored, with_error_feedback(1.5))
    assert restored.compression["dense"][0].error[1, 3, 4] == 1.5 * 39


@pytest.mark.slow
def test_a_saved_state_may_be_donated_at_once(folder):
    init, step = dpjax.make_train_step(lambda w, x: (x @ w) ** 2, optax.sgd(1), mesh=mesh_of(1))
    state, _ = step(init(normal(1, 1000, 1000) / 32), normal(0, 2, 1000))
    expected = jax.tree.map(np.array, state.params)
    with dpjax.Checkpoints(folder) as checkpoints:
        checkpoints.save(state)
        for _ in range(20):
            state, _ = step(state, normal(0, 2, 1000))
        assert_close(checkpoints.restore(state).params, expected, 0)


@pytest.mark.slow
def test_paths_as_people_type_them_and_plain_orbax(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    dpjax.Checkpoints("~/my runs/one/").save(fresh(1.5, 7))
    assert dpjax.Checkpoints("./my runs/one").restore(fresh()).step == 7
    recipe = re.search(
        r"# Plain Orbax.*?(?=```)", (ROOT / "docs/checkpoints.md").read_text(), re.S
    )[0]
    code = recipe.replace("runs/first/4", "my runs/one/7")
    code += "import sys; assert 'dpjax' not in sys.modules; print(params['dense']['kernel'].sum())"
    assert finish(start(sys.executable, "-c", code))[1].splitlines()[-1] == "9.0"


@pytest.mark.slow
@everywhere
def test_other_states_are_refused(folder):
    checkpoints = dpjax.Checkpoints(folder)
    checkpoints.save(fresh(1.5, 7))
    with pytest.raises(ValueError, match=r"params/dense/kernel: float32\[2, 3\] in the checkpoint"):
        checkpoints.restore(fresh(width=4))
    for step in (3, 7):
        with pytest.raises(ValueError, match="already holds step 7.*restore first"):
            checkpoints.save(fresh(2.0, step))


def test_other_numbered_directories_are_left_alone(folder):
    (folder / "1").mkdir(parents=True)
    dpjax.Checkpoints(folder, keep=1).save(fresh(step=5))
    assert sorted(os.listdir(folder)) == ["1", "5"]


def test_names_that_would_collide_are_refused(folder):
    state = dpjax.make_train_step(None, optax.sgd(1))[0]({"a.b": 1.0, "a": {"b": 2.0}})
    with pytest.raises(ValueError, match="under one name"):
        dpjax.Checkpoints(folder).save(state)


@pytest.mark.slow
@pytest.mark.parametrize(("last", "saved"), [("step(state, [1.0])", ["1"]), ("pass", [])])
def test_sigterm_spares_the_best_checkpoint_and_is_never_swallowed(tmp_path, last, saved):
    source = f"""if True:
        import dpjax, optax, signal
        init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1))
        with dpjax.Checkpoints("best", keep=1) as best, dpjax.Checkpoints(".") as latest:
            state = latest.restore(init(0.0))
            best.save(state)
            state, _ = step(state, [1.0])
            signal.raise_signal(signal.SIGTERM)
            {last}
    """
    assert finish(start(sys.executable, "-c", source, cwd=tmp_path))[0] == 75
    assert os.listdir(tmp_path / "best") == ["0"] and sorted(os.listdir(tmp_path)) == [
        *saved,
        "best",
    ]


def with_sigterm(rounds):
    """Counts to `rounds`, with a SIGTERM after the third."""
    for number in range(rounds):
        yield number
        if number == 2:
            signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def counting(monkeypatch):
    """A step that adds one to its parameter, in a process whose SIGTERM is then forgotten."""
    for name in ("requested", "_stop_at"):
        monkeypatch.setattr(preemption, name, getattr(preemption, name))
    return dpjax.make_train_step(lambda w, x: -w * x, optax.sgd(1), mesh=mesh_of(1))


@pytest.mark.slow
@pytest.mark.parametrize("copied", [False, True])
def test_sigterm_never_puts_a_state_in_another_ones_directory(tmp_path, counting, capsys, copied):
    init, step = counting
    a, b = (dpjax.Checkpoints(tmp_path / name) for name in "ab")
    with pytest.raises(SystemExit, match="75"), a, b:
        states = [init(900.0), a.restore(init(100.0)), b.restore(init(-100.0))]
        for _ in with_sigterm(40):
            for i in (0, 1, 1, 1, 2)[copied:]:  # The first has no directory.
                state = jax.tree.map(jnp.copy, states[i]) if copied else states[i]
                states[i] = step(state, [1.0])[0]
    assert [a.restore(init(0.0)).params, b.restore(init(0.0)).params] == (
        [0, 0] if copied else [109, -97]
    )
    assert ("is not saved" in capsys.readouterr().err) == copied


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_sigterm_leaves_a_pretrained_run_alone(tmp_path, counting, order):
    init, step = counting
    dpjax.Checkpoints(tmp_path / "old").save(init(50.0))
    new, old = (dpjax.Checkpoints(tmp_path / name) for name in ("new", "old"))
    with pytest.raises(SystemExit, match="75"), new, old:
        state = init(0.0)
        for checkpoints in [new, old][::order]:
            state = checkpoints.restore(state)
        for number in with_sigterm(40):
            state, _ = step(state, [1.0])
            if number == 0:
                new.save(state)
    assert os.listdir(tmp_path / "old") == ["0"] and new.restore(init(0.0)).params == 53


@pytest.mark.slow
@everywhere
def test_a_path_that_looks_like_a_pattern(folder):
    dpjax.Checkpoints(folder / "hidden=[64,64]").save(fresh(1.5, 7))
    assert_same(dpjax.Checkpoints(folder / "hidden=[64,64]").restore(fresh()), fresh(1.5, 7))


def test_one_checkpoint_is_not_taken_for_an_empty_run():
    with pytest.raises(ValueError, match="is one checkpoint. Pass the directory above"):
        dpjax.Checkpoints(ROOT / "tests/fixtures/format1/7")


def flip_a_bit(step):
    file = max((p for p in step.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def newer_format(step):
    (step / "manifest/metadata").write_text(json.dumps({"format": 4}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "damaged"),
        (lambda step: [p.write_bytes(b"") for p in step.rglob("d/*")], "damaged"),
        (lambda step: shutil.rmtree(step / "state"), "damaged"),
        (lambda step: [shutil.rmtree(step), step.mkdir()], "damaged"),
        (newer_format, "format 4.*Upgrade"),
    ],
)
def test_damage_is_an_error_not_a_fresh_start(folder, damage, message):
    state = dpjax.make_train_step(None, optax.sgd(1))[0](np.random.default_rng(0).random(10**5))
    dpjax.Checkpoints(folder).save(state)
    damage(folder / "0")
    with pytest.raises(ValueError, match=message):
        dpjax.Checkpoints(folder).restore(state)


@everywhere
@pytest.mark.several
def test_a_directory_that_is_not_shared_is_named(tmp_path):
    words = "(?s)do not share one directory.*/0 on rank 0.*/1 on rank 1, without rank 0's files"
    with pytest.raises(ValueError, match=words):
        dpjax.Checkpoints(tmp_path / str(dpjax.init().rank))
    assert not [x for x in tmp_path.rglob("*") if x.is_file()]


def result(output):
    (start, params), *others = re.findall(r"from (\d+) to (.*)", output)
    assert all(other == (start, params) for other in others)
    return int(start), json.loads(params)


@functools.cache
def undisturbed(folder):
    return result(succeed("-n", 2, TRAIN, folder / "undisturbed"))[1]


@pytest.mark.drill
def test_a_killed_job_restarts_and_ends_bit_identical(tmp_path, tmp_path_factory):
    output = succeed("-n", 2, "--max-restarts", 1, TRAIN, tmp_path / "run", "kill", 38)
    assert result(output)[0] in (28, 35)
    assert result(output)[1] == undisturbed(tmp_path_factory.getbasetemp())


@pytest.mark.drill
@pytest.mark.parametrize(("processes", "event"), [(2, "term"), (1, "launcher")])
def test_sigterm_saves_at_an_agreed_step(tmp_path, tmp_path_factory, processes, event):
    command = ["-n", processes, "--devices-per-process", 2 // processes, "--max-restarts", 1, TRAIN]
    status, output = run(*command, tmp_path / "run", event, 3)
    assert status == 75 and "restart 1" not in output, output
    (saved,) = map(int, os.listdir(tmp_path / "run"))
    resumed_at, params = result(succeed(*command, tmp_path / "run"))
    assert 3 <= saved == resumed_at < 100
    assert params == undisturbed(tmp_path_factory.getbasetemp())


@pytest.mark.drill
def test_saved_on_four_devices_in_two_processes_and_resumed_on_three_in_one(tmp_path):
    command = [TRAIN, tmp_path / "run", "kill", 38]
    assert run("-n", 2, "--devices-per-process", 2, *command, KEEP="1")[0] == 137
    resumed_at, params = result(succeed("--devices-per-process", 3, *command, KEEP="1"))
    rng = np.random.default_rng(0)
    x, y, w, velocity = rng.normal(size=(37, 5)), rng.normal(size=37), np.zeros(5), 0
    for epoch in range(20):
        for rows in np.split(np.random.RandomState([0, 0, epoch]).permutation(37), [8, 16, 24, 32]):
            velocity = 0.9 * velocity + 2 * x[rows].T @ (x[rows] @ w - y[rows]) / len(rows)
            w = w - 0.02 * velocity
    assert resumed_at in (28, 35)
    assert_close(np.array(params), w)


@pytest.mark.drill
@pytest.mark.system
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    source = """if True:
        import dataclasses, dpjax, numpy as np, optax, sys
        init, _ = dpjax.make_train_step(None, optax.sgd(1))
        state = init(np.random.default_rng(0).random(10**6))
        with dpjax.Checkpoints(sys.argv[1], keep=1) as checkpoints:
            state = checkpoints.restore(state)
            print("restored", state.step)
            checkpoints.save(dataclasses.replace(state, step=state.step + 1))
    """
    (tmp_path / "disk").mkdir()
    (tmp_path / "save.py").write_text(source)
    script = (
        'mount -t tmpfs -o size=6m none disk && for i in 1 2 3; do "$@"; echo "status $?"; done'
    )
    command = [*DPJAX, "run", "-n", 2, "save.py", "disk"]
    _, output = finish(start("unshare", "-m", "sh", "-c", script, "-", *command, cwd=tmp_path))
    assert re.findall(r"\[0\] restored (\d)", output) == ["0", "1", "1"], output
    assert re.findall(r"(?m)^status (\d+)", output) == ["0", "1", "1"] and "free space" in output


@everywhere
def test_without_a_directory_nothing_is_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dpjax.Checkpoints(None) as checkpoints:
        checkpoints.save(fresh(1.5, 1))
        assert checkpoints.restore(state := fresh()) is state
    assert not os.listdir(tmp_path)
