"""Batches as loaders give them: with text, in mappings, and padded to their own lengths."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._data.lengths import rounded_up
from tests.oracle import assert_close, mine, normal, train_plainly

TEXTS = {
    "list": ["a", "b", "c"],
    "tuple": ("a", "b", "c"),
    "array": np.array(["a", "b", "c"]),
    "objects": np.array(["a", None, float("nan")], object),
    "gaps": [None, "b", None],
    "words": [["a"], [], ["b", "c"]],
    "all missing": [None] * 3,
    "chats": [[{"role": "user", "content": "a"}] * turns for turns in (1, 0, 3)],
    "bytes": [b"a", b"b", b"c"],
    "paths": [Path("a")] * 3,
    "one string": "train",
}


@pytest.mark.parametrize("kind", TEXTS)
def test_the_loss_sees_none_for_text(kind):
    def loss_fn(w, batch):
        assert batch["text"] is None
        return w * batch["x"]

    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0))
    state, _ = step(init(0.0), collections.UserDict(text=TEXTS[kind], x=[1.0, 2.0, 6.0]))
    assert state.params == -3


@pytest.mark.everywhere
def test_text_in_datasets_and_loaders():
    examples = [{"text": f"row {i}", "x": float(i)} for i in range(5)]
    columns = {"text": [row["text"] for row in examples], "x": np.arange(5.0)}
    own = np.arange(5.0) if dpjax.init().is_main else np.zeros(0)
    streams = [dpjax.batches(data, 4) for data in (examples, columns)]
    for stream in *streams, dpjax.shard_batches([{"text": ["a"] * len(own), "x": own}]):
        assert dpjax.predict(lambda _, batch: batch["x"], None, stream).tolist() == [0, 1, 2, 3, 4]
    assert dpjax.shard([("a", "b"), np.ones(2)]).data[0] is None  # As PyTorch collates pairs.


def token_mean(w, batch):
    errors = (batch["frames"] @ w + batch["speaker"].sum(1, keepdims=True) - batch["labels"]) ** 2
    return jnp.where(batch["labels"] >= 0, errors, 0).sum() / (batch["labels"] >= 0).sum()


def sequences(seed, longest):
    lengths = np.linspace(1, longest, 7).astype(int)
    labels = np.where(np.arange(longest) < lengths[:, None], seed + 1, -100)
    return {"frames": normal(seed, 7, longest, 3), "labels": labels, "speaker": normal(9, 7, 5)}


def trimmed(batch):
    longest = (batch["labels"] >= 0).sum(1).max()
    return batch | {name: batch[name][:, :longest] for name in ("frames", "labels")}


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize("how", ["shard_batches", "shard", "shard with a size"])
def test_each_process_pads_to_its_own_longest(how):
    batches = [sequences(seed, longest) for seed, longest in enumerate([11, 6, 13])]
    loader, pad = [trimmed(mine(batch)) for batch in batches], {"frames": 0, "labels": -100}
    if how == "shard_batches":
        stream = dpjax.shard_batches(loader, pad=pad | {"speaker": 0})
    else:
        stream = [dpjax.shard(x, pad=pad, size=8 if "size" in how else None) for x in loader]
    init, step = dpjax.make_train_step(token_mean, optax.sgd(0.1), accumulate=2)
    state = init(np.ones(3))
    for batch in stream:
        state, _ = step(state, batch)
    assert batch.data["frames"].shape[1:] == (16, 3) and batch.data["speaker"].shape[1:] == (5,)
    assert_close(state.params, train_plainly(token_mean, optax.sgd(0.1), np.ones(3), batches)[0])


@pytest.mark.several
@pytest.mark.everywhere
def test_a_loader_that_ends_early_and_fills_that_differ():
    rank = dpjax.init().rank
    stream = dpjax.shard_batches([np.ones((2, n + rank)) for n in [3, 9][: 1 + rank]], pad=0)
    assert [float(jax.jit(jnp.dot)(b.mask, b.data).sum()) for b in stream] == [14, 20]
    with pytest.raises(Exception, match="pad"):
        dpjax.shard(np.ones((2, 3)), pad=rank)


def test_random_lengths_need_few_shapes_and_little_padding():
    lengths = np.random.default_rng(0).integers(1, 1025, 200)
    stream = dpjax.shard_batches((np.ones((8, n), np.int32) for n in lengths), pad=0)
    padded = np.array([batch.data.shape[1] for batch in stream])
    assert len(set(padded)) <= 12 and (padded / lengths).mean() <= 4 / 3


@given(st.integers(0, 1 << 20))
def test_rounding_is_stable_and_at_most_doubles(length):
    assert length <= rounded_up(length) == rounded_up(rounded_up(length)) <= max(8, 2 * length)


@pytest.mark.parametrize(
    ("pad", "words"),
    [(-100, "bool, which cannot hold"), ({"ids": 0}, r"pad names batch\['ids'\]"), ("0", "number")],
)
def test_a_fill_that_cannot_be_meant_is_refused(pad, words):
    with pytest.raises((ValueError, TypeError), match=words):
        dpjax.shard({"mask": np.ones((2, 3), bool)}, pad=pad)


@pytest.mark.everywhere
def test_predict_and_evaluate_take_batches_of_different_lengths():
    own = [np.full((1, n), 1.0 * n) for n in (2, 9)] * dpjax.init().is_main
    found = dpjax.predict(lambda w, x: w * x, 2.0, dpjax.shard_batches(own, pad=0))
    assert found.tolist() == [[4] * 2 + [0] * 14, [18] * 9 + [0] * 7]
    mean = lambda _, x: x.sum() / (x > 0).sum()  # noqa: E731
    scores = dpjax.evaluate(mean, None, dpjax.shard_batches(own, pad=0))
    assert jax.tree.leaves(scores) == pytest.approx([85 / 11])


def test_one_batch_keeps_a_column_of_labels_and_doubts_other_widths():
    batch = {"tokens": np.ones((8, 5), int), "y": np.ones((8, 1))}
    shapes = {name: x.shape[1] for name, x in dpjax.shard(batch, pad=0).data.items()}
    assert shapes == {"tokens": 8, "y": 1}
    with pytest.warns(UserWarning, match="may not be sequences"):
        dpjax.shard(batch | {"y": np.ones((8, 3), int)}, pad=0)
