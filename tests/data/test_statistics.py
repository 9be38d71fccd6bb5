"""`evaluate` of results that cannot be added up from batches, and of totals that may wrap."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._execute import evaluate
from tests.oracle import Compilations, assert_close, mesh_of, mine, normal

everywhere, slow = pytest.mark.everywhere, pytest.mark.slow
PARAMS = {"in": normal(0, 48, 24) / 7, "out": normal(1, 24)}
OVERFLOW = "does not fit its dtype"


def dataset(rows):
    """It drifts, so that no batch has the statistics of all."""
    x = normal(2, rows, 48) + np.linspace(-1, 2, rows, dtype=np.float32)[:, None]
    return {"x": x, "y": x[:, 0] + normal(3, rows)}


def model(params, x):
    return jnp.tanh(x @ params["in"]) @ params["out"]


def auc(scores, labels):
    ranks, positives = jnp.argsort(jnp.argsort(scores)) + 1.0, labels.sum(dtype=float)
    pairs = positives * (len(labels) - positives)
    return ((ranks * labels).sum() - positives * (positives + 1) / 2) / pairs


def state_on(devices, params=PARAMS, model_state=None, **options):
    init, _ = dpjax.make_train_step(
        lambda params, batch: model(params, batch["x"]),
        optax.sgd(1),
        mesh=mesh_of(devices),
        **options,
    )
    return init(params, model_state=model_state)


@pytest.fixture
def few_bytes(monkeypatch):
    """Room for 40 bytes of each of 50 rows. One row of the inputs has 196, and of a layer 96."""
    monkeypatch.setattr(evaluate, "_MOST_BYTES_KEPT", 2000)


@pytest.fixture
def read_little(monkeypatch):
    monkeypatch.setattr(evaluate, "_ROWS_READ_FIRST", 20)


@pytest.mark.slow
@everywhere
@pytest.mark.usefixtures("few_bytes", "read_little")
@pytest.mark.parametrize(
    ("devices", "options"),
    [(3, {}), pytest.param(4, {"shard_params": True}, marks=slow)],
    ids=["replicated", "sharded"],
)
def test_statistics_beside_means_keep_a_few_numbers_of_each_row(devices, options):
    def scores(params, batch, shift, scale):
        x, y = batch["x"], batch["y"]
        guess = model(params, x) * scale + shift
        return {
            "median": jnp.median(guess),
            "r2": 1 - ((guess - y) ** 2).sum() / ((y - y.mean()) ** 2).sum(),
            "auc": auc(guess, y > 0),
            "classes": jnp.zeros(2, int).at[(y > 0).astype(int)].add(1),
            "most": x.max(0),
            "norm": (params["in"] ** 2).sum(),
            "wide": x**2,
            "weighted": (x, x > 0),
            "guess": dpjax.PerRow(guess),
        }

    def fn(params, batch, ctx):
        return scores(params, batch, ctx.model_state, ctx.extra)

    data, state = dataset(43), state_on(devices, model_state=0.5, **options)
    expected = jax.jit(scores)(PARAMS, data, 0.5, 3.0)
    expected |= {"wide": (data["x"] ** 2).mean(), "weighted": data["x"][data["x"] > 0].mean()}
    expected["guess"] = expected["guess"].values
    for _ in range(2):
        with Compilations() as compilations:
            result = dpjax.evaluate(fn, state, dpjax.batches(data, 10), extra=3.0)
        assert_close(result, expected, 1e-4)
    assert compilations.count == 0


@slow
def test_a_million_rows_with_a_model_that_sees_one_batch():
    seen = set()

    def spy(x):
        seen.add(len(x))
        return 2 * x[:, 0] + x[:, 1]

    @jax.jit
    def fn(_, x):
        scores = dpjax.rowwise(lambda x: jax.pure_callback(spy, jax.typeof(x[:, 0]), x))(x)
        return {"median": jnp.median(scores), "variance": scores.var()}

    x = normal(0, 1_000_003, 2) + np.linspace(0, 3, 1_000_003, dtype=np.float32)[:, None]
    result = dpjax.evaluate(fn, state_on(1), dpjax.batches(x, 50_000))
    scores = np.float64(2 * x[:, 0] + x[:, 1])
    assert_close(result, {"median": np.median(scores), "variance": scores.var()}, 1e-4)
    assert seen == {50_000}


def in_layers(params, batch):
    hidden, _ = jax.lax.scan(lambda h, w: (jnp.sin(h + w), None), batch["x"], params["in"].T)
    return jax.nn.relu(hidden[:, :2]).T.reshape(-1)


def picked(params, batch):
    logits = eqx.error_if(batch["x"], jnp.isnan(batch["x"]), "NaN") @ params["in"]
    return logits[jnp.arange(len(logits)), (batch["y"] > 0).astype(int)]


@slow
@pytest.mark.usefixtures("few_bytes")
@pytest.mark.parametrize("scores", [in_layers, picked])
def test_loops_checks_and_other_layouts_of_rows_run_in_batches(scores):
    def fn(params, batch):
        return {"running": jnp.cumsum(scores(params, batch)).std()}

    data = dataset(43)
    assert_close(dpjax.evaluate(fn, PARAMS, dpjax.batches(data, 16)), fn(PARAMS, data), 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x / len(x),
        lambda x: jnp.sin(x) if len(x) > 30 else x,
        lambda x: x * jnp.arange(len(x))[:, None],
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        pytest.param(lambda x: x - x.mean(0), marks=slow),
        pytest.param(lambda x: x * (2 if len(x) > 30 else 1), marks=slow),
    ],
    ids=["count", "branch", "positions", "draw", "other rows", "constant"],
)
def test_a_model_that_is_not_row_wise_is_the_whole_datasets(change):
    def fn(params, batch):
        return {"variance": model(params, change(batch["x"])).var()}

    data = dataset(43)
    result = dpjax.evaluate(fn, state_on(3), dpjax.batches(data, 10))
    assert_close(result, jax.jit(fn)(PARAMS, data), 1e-4)


@slow
@everywhere
def test_draws_do_not_depend_on_the_batches():
    def fn(_, x, ctx):
        own = x + jax.vmap(jax.random.normal)(ctx.row_keys) * jax.random.normal(ctx.key)
        noisy = own + jax.random.normal(ctx.key, x.shape)
        shuffled = jax.vmap(jax.random.normal)(ctx.row_keys[::-1]) * x
        return {"variance": noisy.var() + shuffled.var(), "own": dpjax.PerRow(own)}

    x = normal(0, 21)
    result = dpjax.evaluate(fn, None, dpjax.batches(x, 8))
    assert_close(result, dpjax.evaluate(fn, None, dpjax.batches(x, 21)))
    whole = dpjax.predict(lambda *a, ctx: fn(*a, ctx)["own"], None, dpjax.batches(x, 21))
    assert_close(result["own"], whole)


@pytest.mark.usefixtures("read_little")
def test_a_branch_on_a_length_that_was_not_known_in_time_is_refused():
    def fn(_, x):
        return {"variance": (jnp.sin(x) if len(x) > 30 else jnp.cos(x)).var()}

    with pytest.raises(ValueError, match="something else on all 43 rows"):
        dpjax.evaluate(fn, None, dpjax.batches(normal(0, 43), 8))


@everywhere
def test_batches_of_different_widths_and_sizes():
    batches = [normal(0, 9, 2), normal(1, 37, 5) + 1]
    result = dpjax.evaluate(
        lambda _, x: {"variance": x.mean(1).var(), "x": x}, None, map(mine, batches)
    )
    variance = np.concatenate([x.mean(1) for x in batches]).var()
    assert_close(result, {"variance": variance, "x": np.concatenate(batches, axis=None).mean()})
    for fn in (lambda _, x: {"m": x.var()}, lambda _, x: {"m": x.sum(1).var() / x.shape[1]}):
        with pytest.raises(ValueError, match="Pad the rows of all batches to one shape"):
            dpjax.evaluate(fn, None, map(mine, batches))


def test_too_much_to_keep_is_refused_before_the_model_runs():
    def fn(_, x):
        return {"median": jnp.median(x[:, None] * jnp.arange(10_000.0))}

    with pytest.raises(ValueError, match=r"\['median'\] needs all rows.*at most 4 GiB.*predict"):
        dpjax.evaluate(fn, None, itertools.repeat(np.ones(70_000)))


@slow
def test_all_pairs_of_very_many_rows_are_refused():
    def fn(_, x):
        return {"pairs": (x[:, None] > x).mean()}

    with pytest.raises(ValueError, match="Sort the rows in place of comparing all pairs"):
        dpjax.evaluate(fn, None, dpjax.batches(np.ones(140_000), 70_000))


@slow
def test_a_function_with_collectives_gets_one_batch_of_a_small_dataset(monkeypatch):
    def fn(_, x, ctx):
        return {"median": jnp.median(x), "most": jax.lax.pmax(x.max(), ctx.axis)}

    x = np.arange(32.0) ** 2
    assert dpjax.evaluate(fn, None, dpjax.batches(x, 16)) == {"median": np.median(x), "most": 961}
    monkeypatch.setattr(evaluate, "_ROWS_READ_FIRST", 20)
    with pytest.raises(ValueError, match="With collectives of its own"):
        dpjax.evaluate(fn, None, dpjax.batches(x, 16))


def test_a_mean_counts_each_entry_of_batches_of_different_widths():
    batches = [np.ones((4, 2)), np.zeros((4, 8))]
    result = dpjax.evaluate(
        lambda _, b: {"each": b, "mean": b.mean(), "rows": b.mean(1).mean()}, None, batches
    )
    assert_close(result, {"each": 0.2, "mean": 0.2, "rows": 0.5})
    with pytest.raises(ValueError, match="depends on the shape of the rows"):
        dpjax.evaluate(lambda _, b: {"m": b.mean() + b[:, 0].mean()}, None, batches)


LARGE = np.full(8, 2**30, np.int32)


@everywhere
@pytest.mark.parametrize(
    ("total", "x", "size"),
    [
        (lambda x: x.sum(), LARGE, 8),
        (lambda x: x.sum() * x.sum(), LARGE >> 16, 4),
        (lambda x: x.sum().astype(jnp.int8), LARGE >> 25, 4),
        (lambda x: (x > x.mean()).sum() + x.sum(), LARGE, 8),
        (lambda x: jnp.sort(x).sum(), LARGE, 4),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (lambda x: x.sum(), LARGE >> 2, 4),
                (lambda x: x @ x, LARGE >> 14, 8),
                (lambda x: jnp.zeros(2, int).at[x % 2].add(x), LARGE, 8),
                (lambda x: x.sum(dtype=jnp.uint8), np.full(8, 32, np.uint8), 4),
                (lambda x: x.sum(dtype=float).astype(int), LARGE, 4),
                (lambda x: x.sum().astype(jnp.float16), LARGE >> 16, 4),
                (lambda x: jnp.cumsum(x)[-1], LARGE, 4),
                (lambda x: jax.lax.map(lambda k: (k * x).sum() ** 2, jnp.arange(2)), LARGE >> 9, 4),
            ]
        ),
    ],
)
def test_a_total_that_does_not_fit_is_refused(total, x, size):
    with pytest.raises(ValueError, match=OVERFLOW):
        dpjax.evaluate(lambda _, x: {"total": total(x)}, state_on(1), dpjax.batches(x, size))


def test_totals_that_fit_are_exact_and_hashes_may_wrap():
    def fn(_, x):
        return {"total": x.sum(), "hashes": ((x * 40_503) % 7).sum()}

    def with_median(_, x):
        return fn(_, x) | {"middle": jnp.sort(x * 40_503)[4]}

    # The sum of each batch wraps, and that of both does not.
    x = np.array([*[2**30] * 4, 2**30 - 1, *[-(2**30)] * 3], np.int32)
    for own in (fn, with_median):
        result = dpjax.evaluate(own, state_on(1), dpjax.batches(x, 4))
        assert result == jax.tree.map(int, own(None, x))
        assert result["total"] == sum(x.tolist())
