"""A checkpoint whose save has returned can be restored until its own run's policy retires it."""

import dataclasses
import errno
import functools
import json
import os
import pathlib
import shutil
import signal
import socket
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import dpjax
from dpjax._checkpoints import lease, reading, retries, saving
from tests.checkpoints.test_checkpoints import assert_same
from tests.checkpoints.test_checkpoints import fresh as every_kind
from tests.checkpoints.test_choosing import state_of, tuned
from tests.jobs import ROOT, eventually, finish, start
from tests.oracle import assert_close, mesh_of, normal

everywhere = pytest.mark.everywhere
pytestmark = pytest.mark.filterwarnings("ignore:.*will never remove them")


@pytest.fixture
def folder(tmp_path):
    return dpjax.host.broadcast_object(tmp_path / "run")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.05)


@functools.cache
def counting():
    """A step that adds its batch to `w`. `base` is frozen."""
    options = {"mesh": mesh_of(1), "trainable": "w"}
    init, step = dpjax.make_train_step(lambda p, x: -p["w"] * x, optax.sgd(1), **options)
    return lambda: init({"w": 0.0, "base": np.arange(9.0)}), lambda s, x=1.0: step(s, [x])[0]


@pytest.mark.parametrize("is_same_object", [False, True])
def test_a_second_run_in_one_process_leaves_the_first_alone(folder, is_same_object):
    (fresh, step), checkpoints = counting(), dpjax.Checkpoints(folder)
    for every in (1, 10):
        state = fresh()
        for number in range(1, 3 * every + 1):
            state = step(state)
            if number % every == 0:
                (checkpoints if is_same_object else dpjax.Checkpoints(folder)).save(state)
    dpjax.Checkpoints(folder).save(step(state))
    assert checkpoints.steps() == [1, 2, 3, 20, 30, 31]


def test_two_runs_from_one_state_or_through_one_object_are_two(tmp_path):
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1), donate=False)
    first, one = init(0.0), dpjax.Checkpoints(tmp_path / "one", keep=1)
    for every in (1, 3):
        state = first
        for _ in range(every):
            state, _ = step(state, [1.0])
        dpjax.Checkpoints(tmp_path / "each", keep=1).save(state)
        one.save({"w": np.ones(every)}, step=every)
    assert one.steps() == dpjax.Checkpoints(tmp_path / "each").steps() == [1, 3]


def test_a_nan_in_a_host_array_counts(folder):
    checkpoints = dpjax.Checkpoints(folder, keep=1)
    for step, x in enumerate([1.0, np.nan, np.nan]):
        checkpoints.save(np.array([x]), step=step)
    assert checkpoints.steps() == [0, 2]


@pytest.mark.slow
def test_a_directory_remembers_what_to_keep(folder):
    fresh, step = counting()

    def go_on(scores, **options):
        with dpjax.Checkpoints(folder, **options) as checkpoints:
            state = checkpoints.restore(fresh())
            for score in scores:
                checkpoints.save(state := step(state), score=score)
        return checkpoints.steps()

    assert go_on([5, 1, 6, 7], keep=None, best="min") == [1, 2, 3, 4]
    assert go_on([4]) == [1, 2, 3, 4, 5]
    assert go_on([3], keep=1) == [2, 6]
    assert go_on([9, 0.5, 2], best="max") == [2, 7, 9]


@pytest.mark.slow
def test_an_older_format_loses_nothing_to_a_keep_that_nobody_named(folder):
    shutil.copytree(ROOT / "tests/fixtures/format2-frozen", folder)
    checkpoints = dpjax.Checkpoints(folder)
    checkpoints.restore(tuned(0, rows=4))
    for step in range(8, 12):
        checkpoints.save(tuned(step, rows=4))
    assert checkpoints.steps() == [7, 9, 10, 11]
    assert_same(checkpoints.restore(tuned(0, 0, rows=4), step=7), tuned(7, rows=4))
    checkpoints = dpjax.Checkpoints(folder, keep=1)
    checkpoints.restore(tuned(0, rows=4))
    checkpoints.save(tuned(12, rows=4))
    assert checkpoints.steps() == [12] and len(os.listdir(folder / "frozen")) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no position")
def test_saving_an_older_checkpoints_state_again_keeps_its_format(folder):
    shutil.copytree(ROOT / "tests/fixtures/format1", folder)
    for _ in range(2):
        checkpoints = dpjax.Checkpoints(folder, data=(train := dpjax.batches(np.arange(10), 1)))
        checkpoints.save(checkpoints.restore(every_kind()))
        assert len(train) == 3
    assert json.loads((folder / "7/manifest/metadata").read_text())["format"] == 1


def test_a_nan_batch_does_not_evict_the_last_finite_checkpoint(folder):
    (fresh, step), checkpoints = counting(), dpjax.Checkpoints(folder, keep=2)
    state = dataclasses.replace(fresh(), model_state={"best loss": jnp.float32(np.inf)})
    for x in (1, 1, np.nan, 1, 1):
        checkpoints.save(state := step(state, float(x)))
    assert checkpoints.steps() == [2, 4, 5]
    with pytest.warns(UserWarning, match="restore with step=2"):
        checkpoints.restore(state)


@pytest.mark.parametrize("purge", ["one file", "all"])
def test_frozen_leaves_that_were_purged_are_written_again(folder, purge):
    (fresh, step), checkpoints = counting(), dpjax.Checkpoints(folder)
    checkpoints.save(state := step(fresh()))
    if purge == "all":
        shutil.rmtree(folder / "frozen")
    else:
        next(x for x in (folder / "frozen").rglob("d/*")).unlink()
    checkpoints.save(step(state))
    assert [checkpoints.restore(fresh(), step=n).params["base"][8] for n in (1, 2)] == [8, 8]


@pytest.mark.slow
def test_two_runs_may_share_their_frozen_folder(tmp_path):
    a, b = (dpjax.Checkpoints(tmp_path / name, keep=1) for name in "ab")
    a.save(tuned(1, rows=4))
    (tmp_path / "b").mkdir()
    (tmp_path / "b/frozen").symlink_to(tmp_path / "a/frozen")
    b.save(tuned(1, rows=4))
    a.save(tuned(2, -1, rows=4))
    assert_same(b.restore(tuned(0, 0, rows=4)), tuned(1, rows=4))
    b.save(tuned(2, 2, rows=4))
    assert_same(a.restore(tuned(0, 0, rows=4)), tuned(2, -1, rows=4))


@pytest.mark.slow
@everywhere
def test_a_second_writer_is_refused_and_a_silent_one_is_replaced(folder, monkeypatch):
    monkeypatch.setattr(lease, "_LAPSE_SECONDS", 1.0)
    with dpjax.Checkpoints(folder) as first:
        first.save(state_of(1.0, 1))
        with pytest.raises(ValueError, match="another run is saving in"):
            dpjax.Checkpoints(folder).save(state_of(2.0, 2))
    if dpjax.init().is_main:
        (folder / ".writer-lost").write_text(json.dumps([["another host", ""], 1, 7]))
    first.save(state_of(1.0, 2))
    assert sorted(os.listdir(folder)) == ["1", "2"]


@pytest.mark.slow
def test_a_killed_writer_does_not_delay_its_restart(folder, monkeypatch):
    code = f"""if True:
        import dpjax, time
        with dpjax.Checkpoints({str(folder)!r}) as checkpoints:
            checkpoints.save({{"w": 1.0}}, step=1)
            time.sleep(600)
    """
    writer = start(sys.executable, "-c", code)
    eventually((folder / "1").exists)
    with pytest.raises(ValueError, match=f"process {writer.pid} on {socket.gethostname()}"):
        monkeypatch.setattr(lease, "_LAPSE_SECONDS", 5.0)
        dpjax.Checkpoints(folder).save({"w": 2.0}, step=2)
    writer.send_signal(signal.SIGKILL)
    finish(writer)
    monkeypatch.setattr(lease, "_LAPSE_SECONDS", 1e9)
    dpjax.Checkpoints(folder).save({"w": 2.0}, step=2)
    assert sorted(os.listdir(folder)) == ["1", "2"]


@pytest.mark.parametrize("path", ["runs\\first", "/s3/run", "/gs/run", "/hf/run"])
def test_paths_that_orbax_would_misread_are_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Orbax would take"):
        dpjax.Checkpoints(path)


@pytest.mark.parametrize("files", [["state"], []])
def test_a_numbered_folder_of_the_users_is_left_alone(folder, files):
    checkpoints = dpjax.Checkpoints(folder)
    checkpoints.save(state_of(1.0, 1))
    (folder / "2024").mkdir()
    for name in files:
        (folder / "2024" / name).write_text("mine")
    assert checkpoints.restore(state_of(0.0), skip_damaged=True).step == 1
    checkpoints.save(state_of(1.0, 2))
    with pytest.raises(ValueError, match="2024 exists and is no checkpoint"):
        checkpoints.save(state_of(1.0, 2024))
    assert sorted(os.listdir(folder)) == ["1", "2", "2024"] and os.listdir(folder / "2024") == files


@pytest.mark.parametrize("failures", [2, 100])
@pytest.mark.parametrize("where", ["arrays", "manifest", "listing"])
def test_a_passing_read_error_is_no_damage(folder, monkeypatch, where, failures):
    checkpoints, left = dpjax.Checkpoints(folder), iter(range(failures))
    for step in (1, 2):
        checkpoints.save(state_of(1.0, step))
    path_type = type(checkpoints._directory.path)
    holder, name, error = {
        "arrays": (reading, "_read_item", ValueError("UNAVAILABLE: HTTP response code: 503")),
        "manifest": (path_type, "read_text", OSError(errno.ESTALE, "Stale file handle")),
        "listing": (path_type, "iterdir", OSError(errno.EIO, "Input/output error")),
    }[where]
    original = getattr(holder, name)

    def flaky(path, *args):
        if "2" in path.parts[len(folder.parts) :] and next(left, None) is not None:
            raise error
        return original(path, *args)

    monkeypatch.setattr(holder, name, flaky)
    if failures == 2:
        assert checkpoints.restore(state_of(0.0), skip_damaged=True).step == 2
    else:
        with pytest.raises(OSError, match="cannot be read at the moment"):
            checkpoints.restore(state_of(0.0), skip_damaged=True)
    assert sorted(os.listdir(folder)) == ["1", "2"]


def test_shapes_keep_the_layout_of_their_own_init(folder):
    params = {"w": normal(0, 8, 8)}
    inits = [
        dpjax.make_train_step(None, optax.adam(1), mesh=mesh_of(devices), shard_params=sharded)[0]
        for devices, sharded in [(4, True), (2, False)]
    ]
    shapes = [jax.eval_shape(init, params) for init in inits]
    states = [init(params) for init in inits]
    dpjax.Checkpoints(folder).save(states[1])
    for like, state in zip(shapes, states, strict=True):
        assert (
            dpjax.Checkpoints(folder).restore(like).params["w"].sharding
            == state.params["w"].sharding
        )


def test_a_cast_that_would_overflow_is_refused(folder):
    dpjax.Checkpoints(folder).save(state_of(np.array([1e5, np.inf])))
    with pytest.raises(ValueError, match="params holds 100000.0.*float16 cannot hold"):
        dpjax.load_params(folder, np.zeros(2, np.float16))
    assert dpjax.load_params(folder, np.zeros(2, jnp.bfloat16))[0] == 99840


@pytest.mark.slow
@everywhere
def test_flaxs_train_state_resumes(folder):
    optimizer = optax.adam(0.1)
    gradient = dpjax.value_and_grad(lambda p, x: (p["w"] - x) ** 2)

    @jax.jit
    def step(state, batch):
        return state.apply_gradients(grads=gradient(state.params, batch)[1])

    def run(directory, stop=None):
        train = dpjax.batches(np.arange(16.0), 4, shuffle=True)
        state = train_state.TrainState.create(
            apply_fn=None, params={"w": jnp.ones(())}, tx=optimizer
        )
        with dpjax.Checkpoints(directory, data=train, keep=1) as checkpoints:
            state = checkpoints.restore(state)
            for batch in train:
                checkpoints.save(state := step(state, batch))
                if state.step == stop:
                    break
        return state

    run(folder, 2)
    assert_close(jax.tree.leaves(run(folder)), jax.tree.leaves(run(None)), 0)
    assert dpjax.Checkpoints(folder).steps() == [4]
    assert dpjax.load_params(folder, {"w": 0.0})["w"] > 1


@pytest.mark.slow
@everywhere
def test_any_pytree_comes_back_as_it_was(folder):
    def tree(x):
        sharded = jax.NamedSharding(mesh_of(4), jax.P("data"))
        on_host = {"tokens": x * 2**40, "rate": x / 3, "wide": np.full(2, x / 3), "flag": x > 0}
        on_devices = [
            jax.random.key(x),
            jax.device_put(np.arange(8.0) * x, sharded),
            jnp.ones(2) * x,
        ]
        return on_host, on_devices, {"pair": state_of(float(x), x)}, np.float32(x), None

    checkpoints = dpjax.Checkpoints(folder)
    with pytest.raises(TypeError, match=r"without a step.*step=10"):
        checkpoints.save(tree(1))
    checkpoints.save(tree(1), step=5)
    restored = checkpoints.restore(tree(0))
    for x, y in zip(*map(jax.tree.leaves, (restored, tree(1))), strict=True):
        assert type(x) is type(y) and getattr(x, "committed", 0) == getattr(y, "committed", 0)
        assert getattr(x, "dtype", 0) == getattr(y, "dtype", 0)
        assert (x == y).all() if hasattr(x, "dtype") else x == y
    assert restored[1][1].sharding == tree(0)[1][1].sharding
    with pytest.raises(ValueError, match="does not fit this state"):
        checkpoints.restore({"other": 1.0})


@everywhere
@pytest.mark.several
def test_a_replicated_state_is_read_once_for_the_job(folder, monkeypatch):
    def counted(path, shapes):
        sizes.extend(x.size for x in shapes.values() if x.size > 100)
        return original(path, shapes)

    params, sizes, original = [normal(i, 1000) for i in range(6)], [], reading._read_item
    dpjax.Checkpoints(folder).save(state_of(params))
    monkeypatch.setattr(reading, "_read_item", counted)
    assert_close(
        dpjax.Checkpoints(folder).restore(state_of([0 * x for x in params])).params, params, 0
    )
    assert sum(sizes) == 6000 // dpjax.init().size


@dataclasses.dataclass
class Saved:
    run: int
    w: float
    score: int
    best: str | None
    is_damaged: bool = False


class Directory(RuleBasedStateMachine):
    """`kept` has the checkpoints that must be there, by the manual's rules."""

    @initialize()
    def begin(self):
        self.folder, self.kept = pathlib.Path(tempfile.mkdtemp()), {}
        self.remembered, self.runs = {"keep": 3, "best": None}, 0
        self.open({}, resume=False)

    def teardown(self):
        shutil.rmtree(getattr(self, "folder", ""), ignore_errors=True)

    @rule(
        named=st.fixed_dictionaries(
            {},
            optional={
                "keep": st.sampled_from([1, 2, None]),
                "best": st.sampled_from(["min", "max"]),
            },
        ),
        resume=st.booleans(),
    )
    def open(self, named, resume):
        self.checkpoints, self.named = dpjax.Checkpoints(self.folder, **named), named
        self.state, self.runs = counting()[0](), self.runs + 1
        self.run = self.runs
        if resume and (whole := [k for k, x in self.kept.items() if not x.is_damaged]):
            self.state = self.checkpoints.restore(self.state, skip_damaged=True)
            self.kept = {k: x for k, x in self.kept.items() if k <= max(whole)}
            assert self.state.step == max(whole)
            self.run = self.kept[max(whole)].run
            self.remembered = self.policies[max(whole)]

    @rule(
        is_nan=st.sampled_from([False] * 4 + [True]),
        scores=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    )
    def train_and_save(self, is_nan, scores):
        for score in scores:
            self.state = counting()[1](self.state, np.nan if is_nan else self.runs + 0.0)
            while self.state.step <= max(self.kept, default=0):
                self.state = counting()[1](self.state)
            self.checkpoints.save(self.state, score=score)
            step, self.remembered = int(self.state.step), self.remembered | self.named
            self.policies = getattr(self, "policies", {}) | {step: self.remembered}
            w = float(self.state.params["w"])
            self.kept[step] = Saved(self.run, w, score, self.remembered["best"])
            self.retire(**self.remembered)

    def retire(self, keep, best):
        own = {k: x for k, x in self.kept.items() if x.run == self.run}
        needed = {*list(own)[-(keep or 0) :], *[k for k, x in own.items() if x.w == x.w][-1:]}
        for order, pick in {"min": min, "max": max}.items():
            until = max((k for k, x in own.items() if x.best == order), default=0)
            needed.add(pick((k for k in own if k <= until), key=lambda k: own[k].score, default=0))
        self.kept = {k: x for k, x in self.kept.items() if k in needed or k not in own}

    @precondition(lambda self: self.kept)
    @rule(choice=st.integers(0, 9))
    def damage(self, choice):
        step = list(self.kept)[choice % len(self.kept)]
        for file in (self.folder / str(step)).rglob("d/*"):
            file.write_bytes(b"")
        self.kept[step].is_damaged = True

    @precondition(lambda self: self.kept)
    @rule()
    def purge_frozen_leaves_and_save(self):
        shutil.rmtree(self.folder / "frozen")
        self.train_and_save(False, [5])

    @precondition(lambda self: self.kept)
    @rule(choice=st.integers(0, 9))
    def restore(self, choice):
        step = list(self.kept)[choice % len(self.kept)]
        if not self.kept[step].is_damaged:
            params = dpjax.Checkpoints(self.folder).restore(counting()[0](), step=step).params
            np.testing.assert_array_equal([params["w"], params["base"][8]], [self.kept[step].w, 8])

    @invariant()
    def exactly_those_are_there(self):
        assert dpjax.Checkpoints(self.folder).steps() == list(self.kept)


quiet = pytest.mark.filterwarnings("ignore:.*(is restored|holds a NaN)")
TestDirectory = pytest.mark.slow(quiet(Directory.TestCase))
TestDirectory.settings = settings(phases=[Phase.generate], max_examples=12, stateful_step_count=12)


def test_a_node_that_wakes_up_cannot_write_into_a_later_save_of_its_step(folder, monkeypatch):
    drafts, draft_of = [], saving.draft_of

    def with_a_late_writer(*args):
        for earlier in drafts:
            (earlier / "state").mkdir(parents=True, exist_ok=True)
            (earlier / "state/late").write_text("")
        drafts.append(draft_of(*args))
        return drafts[-1]

    monkeypatch.setattr(saving, "draft_of", with_a_late_writer)
    init, _ = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
    with dpjax.Checkpoints(folder) as checkpoints:
        checkpoints.save(init(1.0))
    shutil.rmtree(folder / "0")  # As if the first job had not finished it.
    with dpjax.Checkpoints(folder) as checkpoints:
        checkpoints.save(init(2.0))
    assert len(set(drafts)) == len(drafts) == 2 and not list(folder.rglob("late"))
    assert dpjax.Checkpoints(folder).restore(init(0.0)).params == 2
