import functools
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from tests.data.test_data import real
from tests.oracle import (
    Compilations,
    assert_close,
    mesh_of,
    mlp_batch,
    mlp_loss,
    mlp_objective,
    mlp_params,
    normal,
)

everywhere = pytest.mark.everywhere
RANK, SIZE = dpjax.init().rank, dpjax.init().size

as_released = functools.partial(dpjax.evaluate, global_batch=False)


def identity(params, x):
    return x


def mean(params, x):
    return {"x": x}


@everywhere
def test_padding_is_not_counted():
    result = dpjax.evaluate(lambda _, x: {"accuracy": x == 0}, None, dpjax.batches(np.arange(5), 4))
    assert result == {"accuracy": 0.2}


@everywhere
def test_predictions_come_once_and_in_order():
    out = dpjax.predict(lambda w, x: {"y": [w * x]}, 2, dpjax.batches(np.arange(512), 48))
    np.testing.assert_array_equal(out["y"][0], 2 * np.arange(512, dtype=np.int32), strict=True)


@pytest.mark.slow
@given(st.integers(1, 50), st.integers(1, 20), st.integers(1, 8))
def test_any_size_of_dataset(rows, batch_size, devices):
    x = normal(0, rows, 2)
    state = dpjax.make_train_step(identity, optax.sgd(1), mesh=mesh_of(devices))[0](0.0)
    assert_close(dpjax.evaluate(mean, state, dpjax.batches(x, batch_size)), {"x": x.mean()})
    assert_close(dpjax.predict(identity, state, dpjax.batches(x, batch_size)), x, 0)


@everywhere
def test_weights_losses_and_model_state():
    data = mlp_batch(0, 29)
    state = dpjax.make_train_step(mlp_loss, optax.sgd(1))[0](mlp_params(), model_state=3.0)

    def fn(params, batch, ctx):
        y, tokens = batch["y"], batch["tokens"]
        return {"y": (jnp.where(tokens, y, jnp.nan) * ctx.model_state, tokens), "none": (y, 0 * y)}

    result = dpjax.evaluate(fn, state, dpjax.batches(data, 8))
    assert_close(result["y"], 3 * data["y"][data["tokens"]].mean())
    assert math.isnan(result["none"])
    result = dpjax.evaluate(mlp_loss, state, dpjax.batches(data, 8))
    assert_close(result, {"loss": mlp_objective(mlp_params(), data)})


def test_sums_keep_their_accuracy_over_1e8_rows():
    x = np.float32(np.random.default_rng(0).random(250_001) + 1000)
    result = dpjax.evaluate(lambda _, x: {"x": x, "n": x > 1000.5}, None, [dpjax.shard(x)] * 400)
    assert result["x"] == pytest.approx(x.mean(dtype=np.float64), rel=2e-7)
    assert result["n"] == (x > 1000.5).mean()


@everywhere
def test_later_epochs_compile_nothing():
    for _ in range(2):
        with Compilations() as compilations:
            dpjax.evaluate(mean, None, dpjax.batches(np.arange(21), 8))
            dpjax.predict(mean, None, dpjax.shard_batches([np.ones(9), np.ones(2)]))
    assert compilations.count == 0


def test_evaluate_reads_no_result_while_it_starts_batches(monkeypatch):
    from dpjax._execute import evaluate

    events, read = [], evaluate.local_blocks
    monkeypatch.setattr(evaluate, "local_blocks", lambda x: events.append("read") or read(x))
    dpjax.evaluate(mean, None, (events.append("start") or np.ones(8) for _ in range(100)))
    assert events.index("read") == 100


@everywhere
@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("lengths", [(5, 3, 4), (0, 2, 0)])
def test_loaders_of_different_lengths(lengths, size):
    def loader(rank):
        return [
            [100 * rank + 10 * i + j for j in range(3 - i % 2)] for i in range(lengths[rank % 3])
        ]

    batches = list(dpjax.shard_batches(loader(RANK), size=size))
    expected = [
        [x for rank in range(SIZE) for own in loader(rank)[i : i + 1] for x in own]
        for i in range(max(lengths[:SIZE]))
    ]
    assert [real(batch) for batch in batches] == expected
    assert len({batch.mask.shape for batch in batches}) <= 1


@everywhere
def test_a_loader_that_fails_is_an_error_everywhere():
    def loader():
        yield np.ones(2)
        if RANK == SIZE - 1:
            raise OSError("bad file")

    with pytest.raises((OSError, RuntimeError), match="bad file"):
        list(dpjax.shard_batches(loader()))


def check_loader(loader):
    assert sorted(dpjax.predict(lambda _, b: b["x"], None, dpjax.shard_batches(loader))) == [
        *range(25)
    ]
    assert dpjax.evaluate(identity, None, dpjax.shard_batches(loader)) == {"x": 12}


@everywhere
def test_grain():
    import grain

    data = grain.MapDataset.range(25).map(lambda i: {"x": i})
    check_loader(data[RANK::SIZE].batch(4).to_iter_dataset())
    assert dpjax.evaluate(identity, None, dpjax.batches(data, 4)) == {"x": 12}


@everywhere
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_pytorch(workers):
    torch = pytest.importorskip("torch")
    data = [{"x": torch.tensor(i)} for i in range(25)]
    check_loader(torch.utils.data.DataLoader(data[RANK::SIZE], 4, num_workers=workers))
    assert dpjax.host.reduce_dict({"a": torch.tensor(1.0)}) == {"a": 1}
    dataset = torch.utils.data.TensorDataset(torch.arange(25))
    assert dpjax.evaluate(lambda _, b: {"x": b[0]}, None, dpjax.batches(dataset, 4)) == {"x": 12}


@pytest.mark.parametrize(
    ("run", "fn", "batches", "message"),
    [
        (dpjax.evaluate, mean, [], "batches is empty"),
        (dpjax.evaluate, mean, {"x": np.ones(3)}, r"dpjax\.batches\(data"),
        (as_released, lambda _, x: {"m": x.sum()}, [np.ones(16)], r"\['m'\] is a scalar"),
        (dpjax.evaluate, lambda _, x: dpjax.Output({"m": x}, x), [np.ones(8)], "is a dict"),
        (dpjax.predict, lambda _, x: x.sum(), [np.ones(8)], "is a scalar"),
        (dpjax.predict, lambda _, x: x.T, [np.ones((8, 3))], r"shape \(3, 1\)"),
        (dpjax.predict, lambda _, x: x.T, [np.ones((24, 3))], "only happens to be as long"),
        (dpjax.predict, identity, [np.ones((8, 3)), np.ones((8, 3, 2))], "number of axes"),
    ],
)
def test_bad_input(run, fn, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(fn, None, batches)
