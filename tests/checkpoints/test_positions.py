"""The data's position goes with the state, and reading ahead loses nothing."""

import itertools
import queue
import signal
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._runtime.preemption import preemption
from tests.data.test_data import real
from tests.jobs import finish, start
from tests.oracle import assert_close, mesh_of, mine, normal

everywhere = pytest.mark.everywhere
ROWS = 23


@pytest.fixture
def folder(tmp_path):
    return dpjax.host.broadcast_object(tmp_path)


@pytest.fixture
def sigterm(monkeypatch):
    for name in ("requested", "_stop_at"):
        monkeypatch.setattr(preemption, name, getattr(preemption, name))
    return lambda: signal.raise_signal(signal.SIGTERM)


def counter(devices=2):
    """A step whose parameters count how often each id has been trained on."""

    def loss_fn(counts, ids):
        return -counts[ids].sum()

    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1), mesh=mesh_of(devices))
    return lambda: init(np.zeros(ROWS)), step


def share():
    return list(range(dpjax.init().rank, ROWS, dpjax.init().size))


class Stateful:
    """A loader with only PyTorch's two methods."""

    def __init__(self):
        self.used = 0

    def __iter__(self):
        while ids := share()[self.used : self.used + 2]:
            self.used += 2
            yield np.array(ids)
        self.used = 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def loader(kind):
    if kind == "own":
        return Stateful()
    if kind == "torchdata":
        module = pytest.importorskip("torchdata.stateful_dataloader")
        return module.StatefulDataLoader(share(), 2, shuffle=True)
    grain = pytest.importorskip("grain")
    if kind == "grain":
        return grain.MapDataset.source(share()).shuffle(0).batch(2)
    sampler = grain.samplers.IndexSampler(len(share()), num_epochs=1, shuffle=True, seed=0)
    steps = [grain.transforms.Batch(2)]
    return grain.DataLoader(data_source=share(), sampler=sampler, operations=steps)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("kind", ["grain", "grain's DataLoader", "own", "torchdata"])
def test_a_loader_resumes_after_every_batch(folder, kind):
    (fresh, step), trained = counter(), True
    while trained:
        train = dpjax.shard_batches(loader(kind), epochs=2, mesh=mesh_of(2))
        with dpjax.Checkpoints(folder, data=train) as checkpoints:
            state, trained = checkpoints.restore(fresh()), False
            # This fetches one batch more than it uses. Some runs end with an epoch.
            for batch, _ in zip(train, range(6), strict=False):
                state, trained = step(state, batch)[0], True
            checkpoints.save(state)
        assert np.ptp(state.params) <= 1 and state.step <= 24
    assert_close(state.params, np.full(ROWS, 2), 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_with_a_generator_resumes_in_the_same_order(folder, workers):
    module = pytest.importorskip("torchdata.stateful_dataloader")

    def shuffled():
        seeded = sys.modules["torch"].Generator().manual_seed(0)
        options = {"shuffle": True, "generator": seeded, "num_workers": workers}
        return module.StatefulDataLoader(range(8), 2, **options)

    (fresh, step), seen, plain = counter(), [], shuffled()
    for count in (0, 1, 3, 2, None):
        train = dpjax.shard_batches(shuffled(), epochs=3, mesh=mesh_of(2))
        with dpjax.Checkpoints(folder, data=train) as checkpoints:
            state = checkpoints.restore(fresh())
            for batch in itertools.islice(train, count):
                state, _ = step(state, batch)
                seen.append(real(batch))
            checkpoints.save(state)
    assert seen == [batch.tolist() for _ in range(3) for batch in plain]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*this loop is empty")
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 4)), min_size=1, max_size=2))
def test_batches_resume_with_another_size(tmp_path_factory, runs):
    folder, seen = tmp_path_factory.mktemp("run"), []
    fresh, step = counter(1)
    for size, count in [*runs, (7, None)]:
        train = dpjax.batches(np.arange(ROWS), size, epochs=2, shuffle=True, mesh=mesh_of(1))
        checkpoints = dpjax.Checkpoints(folder, data=train)
        state, left = checkpoints.restore(fresh()), len(train)
        batches = list(itertools.islice(train, count))
        assert len(batches) == min(left, count or left)
        seen += [i for batch in batches for i in real(batch)]
        for batch in batches:
            state, _ = step(state, batch)
        checkpoints.save(state)
    orders = [np.random.RandomState([0, 0, epoch]).permutation(ROWS) for epoch in (0, 1)]
    assert seen == np.concatenate(orders).tolist()


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_save_before_the_step_and_other_devices(folder, rebuilt):
    for size, devices, stop in [(4, 2, 2), (5, 3, 5), (8, 4, None)]:
        fresh, step = counter(devices)
        train = dpjax.batches(np.arange(ROWS), size, epochs=2, shuffle=True, mesh=mesh_of(devices))
        with dpjax.Checkpoints(folder, data=train) as checkpoints:
            state = checkpoints.restore(fresh())
            next(iter(train))  # A look at the shapes.
            for batch in train:
                if state.step == stop:
                    checkpoints.save(state)
                    break
                state, _ = step(state, dpjax.Batch(batch.data, batch.mask) if rebuilt else batch)
    assert_close(state.params, np.full(ROWS, 2), 0)
    assert len(train) == 6  # The next loop is whole.


@pytest.mark.parametrize("kind", ["batches", "grain"])
@pytest.mark.parametrize("steps_on_a_batch", [1, 3])
def test_a_sigterm_save_is_complete(tmp_path, sigterm, kind, steps_on_a_batch):
    fresh, step = counter()

    def run(stop):
        train = dpjax.batches(np.arange(ROWS), 2, mesh=mesh_of(2))
        train = train if kind == "batches" else dpjax.shard_batches(loader(kind), mesh=mesh_of(2))
        with dpjax.Checkpoints(tmp_path, data=train) as checkpoints:
            checkpoints.extra["batches"] = 0
            state = checkpoints.restore(fresh())
            for batch in train:
                for _ in range(steps_on_a_batch):
                    state, _ = step(state, batch)
                    if state.step == stop:
                        sigterm()
                checkpoints.extra["batches"] += 1
        return state.params, checkpoints.extra

    with pytest.raises(SystemExit, match="75"):
        run(4)
    preemption.requested, preemption._stop_at = False, None
    assert_close(run(None), (np.full(ROWS, steps_on_a_batch), {"batches": 12}), 0)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("through", ["the step", "shard_batches"])
def test_a_short_first_batch_is_padded_as_it_would_have_been(folder, through):
    def loss_fn(w, x, ctx):
        return (w * x * jax.random.bernoulli(ctx.key, 0.5, x.shape) - 1) ** 2

    def run(directory, first, last):
        init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), mesh=mesh_of(4))
        batches = [mine(normal(i, rows)) for i, rows in enumerate([64, 64, 21, 64])]
        data = None
        if through == "shard_batches":
            source = pytest.importorskip("grain").MapDataset.source(batches)
            data = dpjax.shard_batches(source, mesh=mesh_of(4))
        checkpoints = dpjax.Checkpoints(directory, data=data)
        state = checkpoints.restore(init(0.0))
        for batch in itertools.islice(data or batches[first:], last - first):
            state, _ = step(state, batch)
        checkpoints.save(state)
        return state.params

    run(folder, 0, 2)
    assert_close(run(folder, 2, 4), run(None, 0, 4), 0)


@pytest.mark.slow
def test_what_cannot_resume_is_said(tmp_path):
    fresh, step = counter()

    def restore(data, name="with"):
        return dpjax.Checkpoints(tmp_path / name, data=data).restore(fresh())

    train = dpjax.batches(np.arange(ROWS), 4, mesh=mesh_of(2))
    with_data, without = (
        dpjax.Checkpoints(tmp_path / x, data=y) for x, y in {"with": train, "without": None}.items()
    )
    with_data.save(state := step(fresh(), next(train))[0])
    without.save(state)
    with pytest.raises(TypeError, match="position of a generator cannot be saved"):
        restore(dpjax.shard_batches(x for x in [np.ones(1)]))
    with pytest.raises(TypeError, match="data is a list"):
        restore([np.ones(1)])
    with pytest.raises(ValueError, match="rows: 23 in the checkpoint, 9 here"):
        restore(dpjax.batches(np.arange(9), 4))
    with pytest.raises(ValueError, match="seed: None in the checkpoint, 0 here"):
        restore(dpjax.batches(np.arange(ROWS), 4, shuffle=True))
    with pytest.raises(ValueError, match="position in dpjax.batches"):
        restore(dpjax.shard_batches(Stateful()))
    restore(train, "without")
    assert real(next(train)) == [4, 5, 6, 7]
    dpjax.Checkpoints(tmp_path / "plain").save(step(fresh(), np.arange(4))[0])
    with pytest.warns(UserWarning, match="starts afresh"):
        restore(dpjax.shard_batches(Stateful()), "plain")
    with pytest.warns(UserWarning, match="after 1 batches of 4"):
        restore(train, "plain")
    assert real(next(train)) == [4, 5, 6, 7]


@pytest.mark.slow
def test_a_loop_over_epochs_and_an_evaluation_lose_no_batch(tmp_path, sigterm):
    fresh, step = counter()

    def run(stop):
        train = dpjax.batches(np.arange(ROWS), 12, mesh=mesh_of(2))
        with dpjax.Checkpoints(tmp_path, data=train) as checkpoints:
            state = checkpoints.restore(fresh())
            assert len(dpjax.predict(lambda _, ids: ids, state, train)) == ROWS
            for epoch in range(checkpoints.extra.get("epoch", 0), 3):
                checkpoints.extra["epoch"] = epoch
                for batch in train:
                    state, _ = step(state, batch)
                    if state.step == stop:
                        sigterm()
            checkpoints.save(state)
        return state.params

    for stop in (2, 3):  # At the end of an epoch, and within one.
        with pytest.raises(SystemExit, match="75"):
            run(stop)
        preemption.requested, preemption._stop_at = False, None
    assert_close(run(None), np.full(ROWS, 3), 0)


def test_a_position_that_cannot_be_known_is_refused_or_said(tmp_path):
    (fresh, step), train = counter(), dpjax.batches(np.arange(ROWS), 2, mesh=mesh_of(2))
    checkpoints = dpjax.Checkpoints(tmp_path, data=train)
    with pytest.warns(UserWarning, match="Loop over that same object"):
        checkpoints.save(state := step(fresh(), np.arange(2))[0])
    batch, *_ = itertools.islice(train, 4)
    state, _ = step(state, dpjax.Batch(batch.data, batch.mask))
    with pytest.raises(ValueError, match=r"not known which were used.*replace\(batch"):
        checkpoints.save(state)


def test_loaders_of_another_number_of_processes_are_refused(tmp_path):
    checkpoints = dpjax.Checkpoints(tmp_path, data=dpjax.shard_batches(Stateful()))
    checkpoints.save(counter()[0]())
    file = tmp_path / "0/manifest/metadata"
    file.write_text(file.read_text().replace('"processes": [', '"processes": ["", '))
    with pytest.raises(ValueError, match="2 processes' loaders, and this job has 1"):
        checkpoints.restore(counter()[0]())


@pytest.mark.parametrize("wrap", [iter, lambda items: (x for x in items)])
@pytest.mark.parametrize("anew", [False, True])
def test_two_batches_at_a_time_lose_none(wrap, anew):
    items = wrap([np.array([i]) for i in range(7)])
    once, seen = dpjax.shard_batches(items), []
    with pytest.raises(ValueError, match="used up"):
        for _ in range(5):
            chunk = itertools.islice(dpjax.shard_batches(items) if anew else once, 2)
            seen += [i for batch in chunk for i in real(batch)]
    assert seen == list(range(7))


def test_a_grain_iterators_own_state_is_not_ahead():
    dataset = pytest.importorskip("grain").MapDataset.range(10).batch(1)
    first, second = iter(dataset), iter(dataset)
    seen = list(itertools.islice(dpjax.shard_batches(first), 3))
    second.set_state(first.get_state())
    assert [real(x)[0] for x in [*seen, *dpjax.shard_batches(second)]] == list(range(10))


def test_a_new_loop_waits_for_the_last_ones_reads():
    class Persistent:
        """Like a DataLoader with persistent workers, it has one position for all loops."""

        reading = threading.Lock()

        def __iter__(self):
            assert not self.reading.locked()
            self.numbers = iter(range(5))
            return iter(self.read, None)

        def __len__(self):
            return 5

        def read(self):
            with self.reading:
                time.sleep(0.02)
                return next(({"x": [i]} for i in self.numbers), None)

    data = Persistent()
    for stop in (1, 2, 1, None):
        seen = [real(x)["x"][0] for x in itertools.islice(dpjax.shard_batches(data), stop)]
        assert seen == list(range(5))[:stop]


def test_a_loader_that_does_not_start_afresh_loses_nothing():
    class Feed(queue.Queue):
        def __iter__(self):
            while True:
                yield self.get(timeout=5)

    feed, seen = Feed(), []
    for first in (0, 2):
        feed.put([first]), feed.put([first + 1])
        seen += [real(x)[0] for x in itertools.islice(dpjax.shard_batches(feed), 2)]
    assert seen == [0, 1, 2, 3]


def test_a_dataloader_with_persistent_workers_may_be_left_early():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.DataLoader(range(8), num_workers=1, persistent_workers=True)
    for stop in [1, 2, 3] * 4 + [None]:
        seen = [real(x)[0] for x in itertools.islice(dpjax.shard_batches(data), stop)]
        assert seen == list(range(8))[:stop]


@pytest.mark.slow
def test_a_blocked_loader_does_not_keep_the_script_alive():
    code = """if True:
        import dpjax, queue
        def loader():
            yield [1.0]
            yield queue.Queue().get()
        batches = dpjax.shard_batches(loader())
        next(batches)
    """
    assert finish(start(sys.executable, "-c", code), timeout=60) == (0, "")


class Source:
    def __init__(self, row):
        self.row = row

    def __len__(self):
        return 40

    def __getitem__(self, i):
        return self.row(i)


@everywhere
@pytest.mark.several
def test_sources_are_compared_without_false_alarms():
    rank = dpjax.init().rank
    rng, order = np.random.default_rng(rank), np.random.default_rng(rank).permutation(40)
    for row in [
        lambda i: i + rng.normal(),
        lambda i: {"x": -i if rng.random() < 0.5 else i, "weight": 1},
        lambda i: {"x": np.random.default_rng([rank, i]).normal(), "label": i % 3},
    ]:
        assert len(dpjax.batches(Source(row), 8)) == 5
    for data in [
        Source(lambda i: order[i]),
        Source(lambda i: {"x": rng.normal(), "label": order[i], "weight": 1}),
        [{"id": i} for i in order],
        [{"id": i, "x": i + rank * (i == 7)} for i in range(1000)],
        np.arange(1000) + rank * (np.arange(1000) == 7),
    ]:
        with pytest.raises(ValueError, match="(?s)rows with checksum.*in one order"):
            dpjax.batches(data, 8)
    with pytest.raises(ValueError, match="is random, and has other rows on rank"):
        dpjax.batches(Source(lambda i: 2 * i + rank + 0.1 * rng.normal()), 8)
    with pytest.warns(UserWarning, match="most examples will never be used"):
        dpjax.batches(Source(lambda i: {"x": 2 * i + rank, "label": i // 20}), 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dpjax.batches(np.ones(4), 10**9),
        lambda: dpjax.shard(np.ones(4), size=10**10),
        lambda: dpjax.shard_batches([], size=10**10),
        lambda: dpjax.make_train_step(None, optax.sgd(1), accumulate=10**9),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises(ValueError, match="above the limit"):
        call()


def test_an_absurd_number_of_processes_is_refused():
    status, output = finish(start(sys.executable, "-m", "dpjax", "run", "-n", 100000, "x.py"))
    assert status == 2 and "above the limit of 4096" in output
