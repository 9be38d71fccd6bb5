"""A resume uses each row once in each epoch, or is refused."""

import dataclasses
import functools
import itertools
import shutil
import tempfile
import warnings

import jax
import numpy as np
import optax
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import dpjax
from tests.data.test_data import real
from tests.jobs import ROOT
from tests.oracle import assert_close, mesh_of

ROWS = 12


@functools.cache
def counter():
    """Steps whose parameters count how often each id has been trained on."""
    init, step = dpjax.make_train_step(lambda n, ids: -n[ids].sum(), optax.sgd(1), mesh=mesh_of(2))
    return lambda: init(np.zeros(ROWS)), {"direct": step, "jit": jax.jit(step)}


class Shuffling:
    """A loader with a state, which has another order in each pass."""

    def __init__(self):
        self.state = {"epoch": 0, "used": 0}

    def __iter__(self):
        order = np.random.default_rng(self.state["epoch"]).permutation(ROWS)
        while (used := self.state["used"]) < ROWS:
            self.state["used"] += 4
            yield order[used : used + 4]
        self.state = {"epoch": self.state["epoch"] + 1, "used": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def stream(kind="batches", **options):
    if kind == "batches":
        return dpjax.batches(np.arange(ROWS), 4, shuffle=True, mesh=mesh_of(2), **options)
    return dpjax.shard_batches(Shuffling(), mesh=mesh_of(2), **options)


def trained(state, batches, how="direct"):
    for batch in batches:
        state, _ = counter()[1][how](state, batch)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("how", ["direct", "jit"])
@pytest.mark.parametrize(
    "again",
    [
        stream,
        lambda: dpjax.batches(np.arange(ROWS), 6, shuffle=True, start=1, mesh=mesh_of(2)),
        lambda: stream(start=1, seed=5),
    ],
)
def test_a_resume_that_would_repeat_or_skip_is_refused(tmp_path, how, again):
    fresh, checkpoints = counter()[0], dpjax.Checkpoints(tmp_path)
    checkpoints.save(trained(fresh(), itertools.islice(stream(), 1), how))
    with pytest.raises(ValueError, match="after 4 of the 12 examples.*as data="):
        checkpoints.save(trained(checkpoints.restore(fresh()), again(), how))
    assert checkpoints.steps() == [1]
    for rest in (stream(start=1), itertools.islice(stream(), 1, None)):
        assert_close(trained(checkpoints.restore(fresh()), rest, how).params, np.ones(ROWS), 0)
    forgotten = dataclasses.replace(checkpoints.restore(fresh()), position=None)
    assert trained(forgotten, stream()).step == 4


@pytest.mark.slow
def test_a_loader_that_resumes_without_data_is_refused_or_said(tmp_path):
    fresh, parts = counter()[0], list(np.arange(ROWS).reshape(3, 4))

    def resumed(name, source, count):
        checkpoints = dpjax.Checkpoints(tmp_path / name)
        batches = dpjax.shard_batches(source(parts), mesh=mesh_of(2))
        checkpoints.save(trained(fresh(), itertools.islice(batches, count)))
        batches = dpjax.shard_batches(source(parts), mesh=mesh_of(2))
        return trained(checkpoints.restore(fresh()), batches)

    with pytest.raises(ValueError, match="after 2 of the 3 batches"):
        resumed("within", list, 2)
    assert_close(resumed("between", list, 3).params, np.full(ROWS, 2), 0)
    with pytest.warns(UserWarning, match="has not moved this loader there"):
        resumed("generator", iter, 2)


@pytest.mark.filterwarnings("ignore:.*this loop is empty")
@pytest.mark.parametrize("kind", ["batches", "loader"])
@pytest.mark.parametrize(
    ("count", "when", "stop"),
    [
        ("extra", "after the loop", 6),
        ("extra", "after the loop", 3),
        ("extra", "in the loop", 6),
        ("extra", "in the loop", 4),
        ("step", "after the loop", 6),
        ("step", "in the loop", 6),
    ],
)
def test_the_users_own_loop_over_epochs_resumes(tmp_path, kind, count, when, stop):
    def run(directory, stop=None):
        with dpjax.Checkpoints(directory, data=(train := stream(kind))) as checkpoints:
            state, seen = checkpoints.restore(counter()[0]()), []
            done = checkpoints.extra.get("epochs", 0) if count == "extra" else int(state.step) // 3
            for epoch in range(done, 3):
                for batch in train:
                    state, seen = trained(state, [batch]), seen + real(batch)
                    if when == "in the loop" and state.step == stop:
                        return checkpoints.save(state) or seen, state
                if count == "extra":
                    checkpoints.extra["epochs"] = epoch + 1
                if state.step == stop:
                    return checkpoints.save(state) or seen, state
        return seen, state

    (first, _), (rest, state), (expected, undisturbed) = (
        run(tmp_path, stop),
        run(tmp_path),
        run(None),
    )
    assert first + rest == expected and state.step == 9
    assert_close(jax.tree.leaves(state), jax.tree.leaves(undisturbed), 0)


def prefetched(batches):
    yield from list(batches)


@pytest.mark.filterwarnings("ignore:.*this loop is empty")
@pytest.mark.parametrize("kind", ["batches", "loader"])
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        prefetched,
        lambda train: itertools.islice(train, 3),
        lambda train: (dpjax.predict(lambda _, x: x, None, train), train)[1],
    ],
)
def test_a_count_in_extra_holds_however_the_loop_reads(tmp_path, kind, is_inside, wrap):
    def run(stop=None):
        train = stream(kind)
        list(train)  # As for the data's mean.
        with dpjax.Checkpoints(tmp_path, data=train) as checkpoints:
            checkpoints.extra["patience"] = 1
            state = checkpoints.restore(counter()[0]())
            for epoch in range(checkpoints.extra.get("done", 0), 3):
                for batch in train if stop is None and is_inside else wrap(train):
                    state = trained(state, [batch], "jit")
                    if is_inside and state.step == stop:
                        return checkpoints.save(state)
                checkpoints.extra["done"] = epoch + 1
                if state.step == stop:
                    return checkpoints.save(state)
        return state.params

    if kind == "loader" and wrap is not prefetched:
        wrap = iter  # A loader that is left early has no way to begin its next epoch.
    run(6)
    assert_close(run(), np.full(ROWS, 3), 0)


def test_a_resume_of_another_pytree_without_data_is_refused_or_said(tmp_path):
    fresh, train = counter()[0], stream()
    tree = {"model": trained(fresh(), itertools.islice(train, 2))}
    dpjax.Checkpoints(tmp_path, data=train).save(tree, step=2)
    tree = (checkpoints := dpjax.Checkpoints(tmp_path)).restore({"model": fresh()})
    with pytest.raises(ValueError, match="would be repeated"):
        trained(tree["model"], stream())
    with pytest.warns(UserWarning, match="this run has repeated examples"):
        checkpoints.save(tree, step=3)


def test_a_stream_for_each_epoch_does_not_hide_a_resume_that_repeated(tmp_path):
    fresh, checkpoints = counter()[0], dpjax.Checkpoints(tmp_path)
    checkpoints.save(trained(fresh(), itertools.islice(stream(), 2)))
    state = checkpoints.restore(fresh())
    for seed in range(3):
        state = trained(state, stream(seed=seed), "jit")
    with pytest.raises(ValueError, match="would be repeated"):
        checkpoints.save(state)


@pytest.mark.filterwarnings("ignore:.*this loop is empty")
@pytest.mark.parametrize("kind", ["batches", "loader"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_finished_run_stays_finished_until_it_gets_more_epochs(tmp_path, kind, epochs):
    def run(epochs):
        list(train := stream(kind, epochs=epochs))  # A pass that trains nothing does not count.
        checkpoints = dpjax.Checkpoints(tmp_path, data=train)
        checkpoints.save(state := trained(checkpoints.restore(counter()[0]()), train))
        return state.params

    run(epochs)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_close(run(epochs), np.full(ROWS, epochs), 0)
    assert any("this loop is empty" in str(x.message) for x in said) == (epochs == 1)
    assert_close(run(3), np.full(ROWS, 3), 0)


@pytest.mark.parametrize("kind", ["batches", "loader"])
def test_the_position_passes_through_a_scan_and_a_changed_batch(tmp_path, kind):
    fresh, steps = counter()
    checkpoints = dpjax.Checkpoints(tmp_path, data=(train := stream(kind)))
    first, second, _ = (dataclasses.replace(x, data=x.data + 0) for x in train)
    both = jax.tree.map(lambda *x: jax.numpy.stack(x), first, second)
    checkpoints.save(jax.jit(lambda state: jax.lax.scan(steps["direct"], state, both)[0])(fresh()))
    checkpoints = dpjax.Checkpoints(tmp_path, data=(train := stream(kind)))
    assert_close(trained(checkpoints.restore(fresh()), train).params, np.ones(ROWS), 0)


def test_the_stored_format_3_checkpoint_resumes():
    checkpoints = dpjax.Checkpoints(
        ROOT / "tests/fixtures/format3", data=(train := stream("loader"))
    )
    state = trained(checkpoints.restore(counter()[0](), step="best"), train)
    assert_close((state.step, state.params), (3, np.ones(ROWS)), 0)
    assert checkpoints.extra == {"note": "kept"}


class Habits(RuleBasedStateMachine):
    """A script that may do anything between two steps, and must use no row twice in an epoch.

    A loop over `batches` that is left early is followed by a new epoch.
    """

    @initialize(
        kind=st.sampled_from(["batches", "loader"]),
        epochs=st.integers(1, 2),
        how=st.sampled_from(["direct", "jit"]),
    )
    def begin(self, kind, epochs, how):
        self.kind, self.epochs, self.how = kind, epochs, how
        self.folder, self.saved = tempfile.mkdtemp(), []
        self.restart(with_data=True)

    def teardown(self):
        shutil.rmtree(getattr(self, "folder", ""), ignore_errors=True)

    @rule(with_data=st.sampled_from([True, True, False]))
    def restart(self, with_data):
        with_data |= self.kind == "loader"  # Its user may have moved a loader, so that only warns.
        self.train, self.loop = stream(self.kind, epochs=self.epochs), None
        self.checkpoints = dpjax.Checkpoints(self.folder, data=self.train if with_data else None)
        self.state, self.epoch = self.checkpoints.restore(counter()[0]()), list(self.saved)
        self.fault, self.has_batch, self.peeks = None, False, 0

    @precondition(lambda self: self.loop is None and self.peeks < 3)
    @rule()
    def peek(self):
        self.peeks += 1
        next(iter(self.train), None)

    @precondition(lambda self: self.loop is not None and self.steps_in_loop > 1)
    @rule()
    def leave_the_loop(self):
        self.loop = None
        self.is_broken = self.kind == "batches"

    @rule(steps=st.integers(1, 4), then_save=st.booleans())
    def train_on(self, steps, then_save):
        if self.loop is None:
            self.loop, self.steps_in_loop = iter(self.train), 0
        try:
            for _ in range(steps):
                if (batch := next(self.loop, None)) is None:
                    self.loop = None
                    break
                self.state = trained(self.state, [batch], self.how)
                self.steps_in_loop += 1
                self.note(real(batch))
            if then_save:
                self.checkpoints.save(self.state)
                assert not self.fault
                self.saved = list(self.epoch)
        except ValueError as error:
            assert "would be repeated or skipped" in str(error) and self.checkpoints._data is None
            self.restart(with_data=True)

    def note(self, ids):
        """A repeat inside the user's jit is a fault only if a save then accepts it."""
        if vars(self).pop("is_broken", False) and self.has_batch:
            self.epoch = []
        self.has_batch = True
        self.fault = self.fault or set(ids) & set(self.epoch)
        assert self.how == "jit" or not self.fault
        self.epoch = [] if len(self.epoch + ids) >= ROWS else self.epoch + ids


TestHabits = pytest.mark.slow(pytest.mark.filterwarnings("ignore:.*is empty")(Habits.TestCase))
TestHabits.settings = settings(phases=[Phase.generate], max_examples=15, stateful_step_count=14)
