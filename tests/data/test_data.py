import collections
import sys
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from tests.jobs import eventually, finish, start
from tests.oracle import mesh_of, mine

everywhere = pytest.mark.everywhere


def whole(x):
    own = {s.index[0].start or 0: np.asarray(s.data) for s in x.addressable_shards}
    parts = {k: v for part in dpjax.host.all_gather_object(own) for k, v in part.items()}
    return np.concatenate([parts[k] for k in sorted(parts)])


def real(batch):
    return jax.tree.map(lambda x: whole(x)[whole(batch.mask)].tolist(), batch.data)


class Source:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        self.read.append((i, threading.current_thread()))
        return {"id": i, "pair": [i, -i]}


@everywhere
@pytest.mark.parametrize("size", [None, 14])
@pytest.mark.parametrize("rows", [0, 1, 5, 14])
def test_shard_keeps_every_row_in_order(rows, size):
    batch = dpjax.shard({"x": mine(np.arange(1, rows + 1))}, size=size)
    assert real(batch) == {"x": list(range(1, rows + 1))}
    if rows and size is None:
        assert whole(batch.data["x"]).min() > 0  # The padding is made of real rows.


def test_shard_copies_so_that_loaders_may_reuse_buffers():
    raw = np.ones(8 * 1024 + 16, np.float32)
    x = raw[-raw.ctypes.data % 64 // 4 :][: 8 * 1024]  # Aligned, so a device could adopt it.
    batch = dpjax.shard(x)
    x[:] = 0
    assert batch.data.min() == 1


def test_ordinary_inputs():
    batch = dpjax.shard({"list": [[1, 2], [3, 4]], "device": jax.numpy.ones(2), "f64": np.ones(2)})
    assert real(batch) == {"list": [[1, 2], [3, 4]], "device": [1, 1], "f64": [1, 1]}
    assert real(next(dpjax.batches([{"a": 1}, {"a": 2}], 2))) == {"a": [1, 2]}
    assert real(next(dpjax.batches([np.arange(2), np.arange(2)], 2))) == [[0, 1], [0, 1]]
    assert real(next(dpjax.batches(np.arange(2, dtype=">i4"), 2))) == [0, 1]


@everywhere
def test_the_order_is_the_same_for_every_world():
    seen = [real(b) for b in dpjax.batches(np.arange(10), 4, epochs=2, shuffle=True, seed=3)]
    orders = [np.random.RandomState([0, 3, epoch]).permutation(10).tolist() for epoch in (0, 1)]
    assert seen == [order[i : i + 4] for order in orders for i in (0, 4, 8)]


@everywhere
def test_drop_remainder_leaves_out_each_epochs_short_batch():
    batches = dpjax.batches(np.arange(11), 5, epochs=2, drop_remainder=True)
    assert [real(b) for b in batches] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]] * 2


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 8), st.integers(0, 9), st.booleans())
def test_batches_equal_slices(length, size, devices, start, drop):
    drop = drop and length >= size
    options = {"epochs": 2, "start": start, "drop_remainder": drop, "mesh": mesh_of(devices)}
    batches = dpjax.batches(np.arange(length), size, **options)
    slices = [list(range(i, min(length, i + size))) for i in range(0, length, size)]
    loop = [s for s in slices if len(s) == size or not drop] * 2
    assert len(batches) == len(loop[start:]) and [real(b) for b in batches] == loop[start:]
    if start >= len(loop):
        with pytest.raises(ValueError, match="start= has skipped a whole loop"):
            list(batches)
        return
    assert [real(b) for b in batches] == loop and len(batches) == len(loop)
    assert len({b.mask.shape for b in batches}) <= 1


@everywhere
def test_each_process_reads_only_its_own_rows_and_none_before_start():
    source = Source(72)
    assert real(next(dpjax.batches(source, 24, start=2)))["pair"][0] == [48, -48]
    compared = 32 * (dpjax.init().size > 1)
    read = dpjax.host.all_gather([i for i, _ in source.read[compared:]])
    assert np.concatenate(read).tolist() == list(range(48, 72))


@everywhere
def test_examples_that_mix_integers_and_floats():
    batches = list(dpjax.batches([{"y": y} for y in [0, 1, 0.5, 1, 2, 3]], 4))
    assert [real(b)["y"] for b in batches] == [[0, 1, 0.5, 1], [2, 3]]
    assert {b.data["y"].dtype for b in batches} == {np.dtype("float32")}
    with pytest.raises(ValueError, match="Pad the examples"):
        dpjax.batches([{"t": [1] * n} for n in (3, 3, 5, 5)], 4)


@pytest.mark.slow
def test_a_loop_left_unfinished_exits_quietly():
    code = "import dpjax, numpy; b = dpjax.batches(numpy.ones(99), 1); next(b); dpjax.kept = b"
    assert finish(start(sys.executable, "-c", code)) == (0, "")


def test_a_peek_or_a_donation_does_not_spoil_later_loops():
    batches = dpjax.batches(collections.UserDict(x=np.ones(24)), 8)
    next(batches).mask.delete()
    assert [sum(int(b.mask.sum()) for b in batches) for _ in range(3)] == [16, 24, 24]


def test_prefetch_reads_ahead_in_a_thread_that_ends():
    source = Source(800)
    batches = iter(dpjax.batches(source, 8))
    next(batches)
    eventually(lambda: len(source.read) == 24)
    reader = source.read[-1][1]
    assert reader is not threading.current_thread()
    del batches
    eventually(lambda: not reader.is_alive())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dpjax.shard({"a": np.ones(3), "b": np.ones(2)}), r"\['a'\]: 3\s+batch\['b'\]: 2"),
        (lambda: dpjax.shard({"a": np.ones(3), "lr": 0.1}), r"\['lr'\]: a scalar\s+.*extra="),
        (lambda: dpjax.shard({"id": np.array([2**40 + 5])}), r"\['id'\].*1099511627781.*X64"),
        (lambda: dpjax.shard({"x": np.array([1e300])}), r"\['x'\].*float64"),
        (lambda: dpjax.shard({"name": ["a", "b"]}), "no arrays"),
        (lambda: dpjax.shard({"x": [[1], [1, 2]]}), r"(?s)\['x'\] is not an array.*Pad"),
        (lambda: dpjax.shard(np.ones(5), size=4), "5 rows, more than size=4"),
        (lambda: list(dpjax.batches([1, 2, 0.5], 2)), "first batch it had int32"),
        (lambda: dpjax.shard({}), "no arrays"),
        (lambda: dpjax.batches({"x": np.ones(0)}, 4), "dataset is empty"),
        (lambda: dpjax.batches([], 4), "dataset is empty"),
        (lambda: dpjax.batches(np.ones(3), 0), "batch_size=0"),
        (lambda: dpjax.batches(np.ones(3), 4, drop_remainder=True), "do not fill one batch"),
        (lambda: dpjax.batches(np.ones(5), 4, drop_remainder="False"), "True or False"),
        (lambda: dpjax.batches(np.ones(5), 4, shuffle="False"), "True or False"),
        (lambda: dpjax.shard(np.ones((1, 2)), pad=0, pad_side="Left"), "'left' or 'right'"),
        (lambda: dpjax.shard_batches([], pad_side="left"), "Pass pad= too"),
        (lambda: dpjax.batches(iter([1]), 4), "shard_batches"),
        (lambda: list(dpjax.batches({"id": np.array([2**40])}, 4)), r"data\['id'\].*truncate"),
        (lambda: list(dpjax.batches([{"t": [1]}, {"t": [1, 2]}], 4)), r"\(2,\) in example 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@everywhere
@pytest.mark.several
def test_one_process_with_bad_input_is_an_error_on_all():
    odd = dpjax.init().rank == 1
    with pytest.raises(ValueError, match="on rank 1: the batch's leaves disagree"):
        dpjax.shard({"a": np.ones(2), "b": np.ones(2 + odd)})
    with pytest.raises(ValueError, match=r"rows of float32\[3\] on rank 1"):
        dpjax.shard(np.ones((2, 2 + odd)))
    with pytest.raises(ValueError, match="(?s)rows: 8 on .*; 9 on rank 1.*shard_batches"):
        dpjax.batches(np.ones(8 + odd), 4)
    with pytest.raises(ValueError, match="on rank 1: the dataset is empty"):
        dpjax.batches(np.ones(0 if odd else 8), 4)


@pytest.mark.everywhere
@pytest.mark.several
def test_a_share_of_the_data_is_not_taken_for_the_whole():
    world = dpjax.init()
    share = np.arange(60.0)[world.rank :: world.size]
    with pytest.raises(ValueError, match=r"(?s)data\['x'\]: rows with checksum.*shard_batches"):
        dpjax.batches({"x": share}, 4)
