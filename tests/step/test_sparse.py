import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._runtime.compat import barriers_stop_fusion
from tests.jobs import ROOT, succeed
from tests.oracle import assert_close, mesh_of, mine, normal, on_each, train, train_plainly

everywhere = pytest.mark.everywhere
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SGD = optax.sgd(0.5)
LARGE, SMALL = 503, 11  # Tables that are sent as rows, and whole.


def reduce(indices, values, num_rows, op="sum", check_vma=False):
    def fn(indices, values):
        return dpjax.sparse_all_reduce(dpjax.SparseRows(indices, values, num_rows), "data", op)

    return on_each(fn, mesh_of(4), np.asarray(indices), values, check_vma=check_vma)


@everywhere
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("num_rows", [3, 100])
def test_mean_of_rows(num_rows, check_vma):
    for rows in reduce(
        [[0, 1], [0, 2]] * 2, np.ones((4, 2), np.float32), num_rows, "mean", check_vma
    ):
        assert rows.indices[:3].tolist() == [0, 1, 2] and (rows.indices[3:] == num_rows).all()
        assert rows.values[:3].tolist() == [1, 0.5, 0.5] and not rows.values[3:].any()


@pytest.mark.slow
@everywhere
@given(
    st.integers(0, 99),
    st.sampled_from([(1, ()), (6, (2, 3)), (700, (64,))]),
    st.sampled_from([5, 40, 5000]),
)
def test_any_rows_equal_the_dense_sum(seed, shape, num_rows):
    (count, trailing), rng = shape, np.random.default_rng(seed)
    indices = rng.integers(-num_rows, num_rows, (4, count))
    indices[rng.random((4, count)) < rng.choice([0, 0.9, 1], (4, 1))] = num_rows
    values = np.float32(rng.integers(1, 99, (4, count, *trailing))) / np.float32(4096 * 7)
    values[indices == num_rows] = np.nan
    expected = np.zeros((num_rows + 1, *trailing))
    np.add.at(expected, np.where(indices < 0, indices + num_rows, indices), values)
    results = reduce(indices, values, num_rows)
    assert_close(results[0].to_dense(), expected[:-1])
    real = results[0].indices[results[0].indices < num_rows]
    assert real.tolist() == sorted({*(indices[indices < num_rows] % num_rows)})
    own = [r.values.tobytes() + r.indices.tobytes() for r in results]
    assert len({x for part in dpjax.host.all_gather_object(own) for x in part}) == 1


@pytest.mark.parametrize("num_rows", [5, 500])
def test_check_vma_knows_that_the_sum_is_replicated(num_rows):
    def total(ids):
        return dpjax.sparse_all_reduce(dpjax.SparseRows(ids, ids * 1.0, num_rows), "data")

    specs = {"mesh": mesh_of(4), "in_specs": jax.P("data"), "out_specs": jax.P()}
    rows = jax.jit(jax.shard_map(total, **specs))(np.arange(8) % 3)
    assert rows.to_dense()[:4].tolist() == [0, 3, 4, 0]


def test_one_id_many_times_is_sent_once_and_counted_in_full(monkeypatch):
    from dpjax._collectives import sparse_rows as sparse

    counts, gather = [], sparse.all_gather_ragged

    def spy(x, count, axis, method):
        jax.debug.callback(counts.append, count)
        return gather(x, count, axis)

    monkeypatch.setattr(sparse, "all_gather_ragged", spy)
    rows = reduce(np.full((4, 4096), 7), np.ones((4, 4096), jnp.bfloat16), 10**6)[0]
    assert counts == [1] * 4 and rows.values[0] == 4 * 4096 and rows.values.dtype == jnp.bfloat16


def batch_of(seed, rows, num_rows):
    ids = np.random.default_rng(seed).integers(0, min(num_rows, 30), (rows, 3)) * 7 % num_rows
    return {"ids": ids, "y": normal(seed, rows, 4)}


def params_of(num_rows):
    return {"table": normal(0, num_rows, 4), "w": normal(1, 4, 4)}


def loss_with(lookup):
    def losses(params, batch):
        return (jnp.tanh(lookup(params["table"], batch["ids"]) @ params["w"]) - batch["y"]) ** 2

    return losses


def scanned(table, ids):
    return jax.lax.scan(lambda h, i: (h / 2 + table[i], None), jnp.zeros((len(ids), 4)), ids.T)[0]


LOOKUPS = {
    "index": lambda t, i: t[i].sum(1),
    "take": lambda t, i: jnp.take(t, i, axis=0).sum(1),
    "twice": lambda t, i: t[i[:, 0]] * t[i[:, 1]],
    "jit": jax.jit(lambda t, i: t[i].sum(1)),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda j: t[j]), 1)(i).sum(0),
    "scan": scanned,
    "scalars in a scan": lambda t, i: jax.lax.map(lambda j: t[j], i[:, 0]),
    "remat": jax.checkpoint(scanned),
    "linen": lambda t, i: nn.Embed(len(t), 4).apply({"params": {"embedding": t}}, i).sum(1),
    "negative": lambda t, i: t[i - 99].sum(1),
    "out of range": lambda t, i: t[(i - 99) * 9].sum(1),
    "out of range, vmap": lambda t, i: jax.vmap(lambda j: t[j])((i[:, 0] - 99) * 9),
    "clipped": lambda t, i: jnp.take(t, (i - 99) * 9, axis=0, mode="clip").sum(1),
    "filled": lambda t, i: t.at[i * 9].get(mode="fill", fill_value=1).sum(1),
    "uint8 ids": lambda t, i: jnp.take(t, i.astype(np.uint8), axis=0).sum(1),
    "static row": lambda t, i: t[i].sum(1) * t[0] + t[2:8:3].sum(0),
    "frozen use": lambda t, i: t[i].sum(1) * jax.lax.stop_gradient(t).mean(0),
    "never": lambda t, i: jnp.ones((len(i), 4)),
}
losses = loss_with(LOOKUPS["index"])


def check_dense(loss_fn, params, batches, optimizer=SGD, tolerance=1e-5, **options):
    state, _ = train(loss_fn, optimizer, params, batches, **{"sparse": ["table"]} | options)
    expected, _ = train_plainly(lambda p, b: loss_fn(p, b).mean(), optimizer, params, batches)
    assert_close(state.params, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.interpreters
def test_lookups_as_people_write_them(name):
    check_dense(
        loss_with(LOOKUPS[name]), params_of(LARGE), [batch_of(0, 11, LARGE)], mesh=mesh_of(2)
    )


@pytest.mark.slow
def test_a_table_cast_to_bfloat16():
    loss_fn = loss_with(lambda t, i: t.astype(jnp.bfloat16)[i].astype(float).sum(1))
    check_dense(loss_fn, params_of(LARGE), [batch_of(0, 11, LARGE)], tolerance=2e-3)


@pytest.mark.slow
def test_equinox():
    batches = [batch_of(0, 11, SMALL)]
    layer = eqx.nn.Embedding(LARGE, 4, key=jax.random.key(0))
    check_dense(lambda m, b: jax.vmap(m)(b["ids"][:, 0]) ** 2, layer, batches, sparse="weight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lookup", "reason"),
    [
        (lambda t, i: (t[i].sum(1) @ t.T)[:, :4], "used whole, by (transpose|dot_general)"),
        (lambda t, i: (t * 2)[i].sum(1), "used whole, by mul"),
        (lambda t, i: t[i[:, :1], jnp.arange(4)], "indexed by something other than whole rows"),
        (
            lambda t, i: jax.lax.cond(jnp.zeros(()) >= 0, lambda: t[i], lambda: -t[i]).sum(1),
            "used whole, by cond",
        ),
    ],
)
def test_other_uses_get_the_dense_gradient_and_one_warning(lookup, reason):
    batches = [batch_of(seed, rows, LARGE) for seed, rows in enumerate((11, 40))]
    with pytest.warns(UserWarning, match=f"'table' is {reason}") as caught:
        check_dense(loss_with(lookup), params_of(LARGE), batches, optax.sgd(0.1, 0.9), accumulate=2)
    assert len(caught) == 1


OPTIMIZERS = {
    "adagrad": optax.adagrad(0.3),
    "clipped": optax.chain(optax.clip(0.05), optax.clip_by_global_norm(0.02), optax.sgd(3)),
    "apart": optax.multi_transform(
        {"rows": optax.adagrad(0.3), "rest": optax.lamb(0.01)}, {"table": "rows", "w": "rest"}
    ),
    "wrapped": optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(lambda n: 1 / (n + 1)), 3),
}


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("num_rows", [LARGE, SMALL])
@pytest.mark.parametrize(("name", "accumulate"), [*zip(OPTIMIZERS, (1, 2, 1, 1), strict=True)])
def test_optimizers_that_equal_the_dense_result(name, accumulate, num_rows):
    batches = [batch_of(seed, rows, num_rows) for seed, rows in enumerate((13, 2, 9))]
    batches[2]["ids"][:] = 5  # The accumulator must see the summed row once.
    check_dense(losses, params_of(num_rows), batches, OPTIMIZERS[name], accumulate=accumulate)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("num_rows", [LARGE, SMALL])
def test_adamw_is_lazy(num_rows):
    params = params_of(num_rows)
    batches = [batch_of(seed, rows, num_rows) for seed, rows in enumerate((13, 1, 2, 1))]
    optimizer = optax.adamw(0.01, eps=1e-3, weight_decay=0.5)
    state, _ = train(losses, optimizer, params, batches, sparse=["table"])
    mean, square = ({k: np.zeros_like(x) for k, x in params.items()} for _ in range(2))
    for t, batch in enumerate(batches, 1):
        grads = jax.grad(lambda p, b: losses(p, b).mean())(params, batch)
        for name, rows in (("table", np.unique(batch["ids"])), ("w", slice(None))):
            g = np.asarray(grads[name])[rows]
            m = mean[name][rows] = 0.9 * mean[name][rows] + 0.1 * g
            v = square[name][rows] = 0.999 * square[name][rows] + 0.001 * g * g
            direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
            params[name][rows] -= 0.01 * (direction + 0.5 * params[name][rows])
    assert_close((state.params, state.opt_state[0].mu), (params, mean))


def two_tables(params, batch):
    return jnp.tanh(params["a"][batch[:, 0]] * params["b"][batch[:, 1:]].sum(1) * params["w"])


@everywhere
@pytest.mark.parametrize(
    "optimizer",
    [
        OPTIMIZERS["adagrad"],
        OPTIMIZERS["clipped"],
        OPTIMIZERS["wrapped"],
        optax.chain(SGD, optax.masked(optax.scale(0.1), lambda p: large(p, 20_000))),
    ],
)
@pytest.mark.slow
def test_many_rows_are_each_updated_once(optimizer):
    """In chunks, unless the optimizer takes a norm or would take a chunk for a small array."""
    params = {"a": normal(0, 5000, 64), "b": normal(1, 5000, 64), "w": normal(2, 64)}
    distinct = np.random.default_rng(0).permutation(5000)[:3600].reshape(1200, 3)
    batches = [distinct, distinct % 700, distinct % 2]

    def loss_fn(params, batch):
        return 1000 * two_tables(params, batch)

    check_dense(loss_fn, params, batches, optimizer, 1e-4, sparse=["a", "b"])


@pytest.mark.slow
def test_chunks_copy_no_table_and_load_their_rows_first():
    options = {"sparse": ["a", "b"], "skip_nonfinite": True, "mesh": mesh_of(2)}
    init, step = dpjax.make_train_step(two_tables, optax.adamw(1), **options)
    params = dict.fromkeys("ab", jax.ShapeDtypeStruct((10**6, 64), np.float32)) | {"w": 1.0}
    compiled = step.lower(jax.eval_shape(init, params), np.zeros((1200, 3), int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**7
    if barriers_stop_fusion():  # A number from each of 4 cache lines, for 2 tables and 2 moments.
        assert len(re.findall(r"f32\[1024,1,1\]\S* gather", compiled.as_text())) == 6


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 3])
def test_64_bits_and_no_rank_promotion(devices):
    ids = np.random.default_rng(0).integers(9000, size=2000)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        params = {"table": np.float64(normal(0, 9000, 64))}
        options = {"tolerance": 1e-12, "mesh": mesh_of(devices)}
        check_dense(lambda p, i: jnp.sin(p["table"][i]), params, [ids], **options)


def test_an_optimizers_side_effect_happens_once():
    calls = []
    noisy = optax.stateless(lambda g, _: (jax.debug.callback(lambda: calls.append(1)), g)[1])
    params, ids = {"table": normal(0, 9000, 64)}, np.arange(2000)
    options = {"sparse": ["table"], "mesh": mesh_of(1)}
    jax.block_until_ready(train(lambda p, i: p["table"][i], noisy, params, [ids], **options))
    jax.effects_barrier()
    assert calls == [1]


@pytest.mark.slow
def test_an_optimizer_with_one_number_for_each_row():
    def update(grads, sums, _):
        sums = jax.tree.map(lambda s, g: s + (g * g).sum(1), sums, grads)
        return jax.tree.map(lambda g, s: -g / jnp.sqrt(s.reshape(-1, 1)), grads, sums), sums

    def init(params):
        return jax.tree.map(lambda x: jnp.ones(len(x)), params)

    batches = [batch_of(seed, 9, LARGE) for seed in (0, 1)]
    check_dense(losses, params_of(LARGE), batches, optax.GradientTransformation(init, update))


@pytest.mark.skipif(not barriers_stop_fusion(), reason="see docs/sparse.md")
@pytest.mark.parametrize(
    "loss_fn",
    [
        jax.checkpoint(lambda t, i: t[i] ** 2),
        lambda t, i: t[i],
        lambda t, i: dpjax.Output(t[i] ** 2, metrics={"other": t[i + 1]}),
    ],
)
def test_a_read_that_the_gradient_does_not_need_copies_no_table(loss_fn):
    init, step = dpjax.make_train_step(loss_fn, optax.adagrad(1), sparse=[""], mesh=mesh_of(1))
    state = jax.eval_shape(init, jax.ShapeDtypeStruct((10**6, 64), np.float32))
    compiled = step.lower(state, np.arange(2000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**7


@pytest.mark.slow
def test_padding_and_masked_tokens_touch_no_row():
    def loss_fn(table, ids, ctx):
        ids = jnp.where(ctx.mask[:, None], ids, 9)
        return dpjax.Output(table[ids] ** 2, ids != 0)

    table = normal(0, LARGE)
    state, _ = train(loss_fn, optax.adamw(0.1), table, [np.array([[3, 0], [4, 0]])], sparse=[""])
    assert np.flatnonzero(state.params != table).tolist() == [3, 4]


@pytest.mark.slow
@everywhere
def test_a_skipped_step_changes_no_row():
    init, step = dpjax.make_train_step(losses, optax.adam(1), sparse=["table"], skip_nonfinite=True)
    batch = batch_of(0, 9, LARGE)
    batch["y"][-1] = np.inf
    state, metrics = step(init(params_of(LARGE)), mine(batch))
    assert metrics["skipped"] and not state.opt_state[0].nu["table"].any()
    assert_close(state.params, params_of(LARGE), 0)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("num_rows", [LARGE, SMALL])
def test_value_and_grad_returns_rows_and_the_users_check_passes(num_rows):
    params, batch = params_of(num_rows), batch_of(0, 9, num_rows)
    rows = dpjax.value_and_grad(losses, sparse=["table"])(params, mine(batch))[1]["table"]
    assert_close(rows.to_dense(), jax.grad(lambda p: losses(p, batch).mean())(params)["table"])
    check = dpjax.testing.assert_matches_single_device
    check(losses, optax.adamw(0.1, weight_decay=1), params, mine(batch), sparse=["table"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_no_array_of_the_tables_shape_is_made(accumulate, dtype):
    loss_fn = loss_with(lambda t, i: scanned(t.astype(jnp.bfloat16), i))
    options = {"sparse": ["table"], "accumulate": accumulate, "skip_nonfinite": True}
    init, step = dpjax.make_train_step(loss_fn, optax.adam(1), mesh=mesh_of(2), **options)

    def temporary(num_rows):
        params = params_of(1) | {"table": jax.ShapeDtypeStruct((num_rows, 4), dtype)}
        lowered = step.lower(jax.eval_shape(init, params), batch_of(0, 16, num_rows))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    if dtype != np.float32 and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA widens a half-precision scatter on the CPU; see docs/sparse.md")
    assert temporary(10**7) - 500 < temporary(10**5) < 10**5  # Buffers are aligned.


def large(params, limit=1000):
    return jax.tree.map(lambda x: x.size > limit, params)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lamb(1), "scale_by_trust_ratio.*LAMB"),
        (optax.adafactor(1), "block_rms|scale_by_factored_rms"),
        (optax.adafactor(1, min_dim_size_to_factor=2), "scale_by_factored_rms"),
        (optax.MultiSteps(SGD, 2), "MultiSteps.*accumulate"),
        (optax.rprop(1), "Rprop"),
        (optax.chain(SGD, optax.masked(optax.set_to_zero(), large)), "number of rows"),
        (optax.chain(SGD, optax.masked(optax.scale(10), large)), "number of rows"),
        (optax.stateless(lambda g, _: jax.tree.map(jnp.flip, g)), "mixes.*in rev.*test_sparse.py"),
        (optax.lbfgs(), "LBFGS.*not row by row"),
        (optax.noisy_sgd(1, key=0), "add_noise"),
        (optax.clip_by_block_rms(1), "number of rows.*clip_by_block_rms"),
        (optax.chain(optax.trace(0.9), optax.clip_by_global_norm(1)), "mixes.*clip_by_global_norm"),
    ],
)
def test_optimizers_that_mix_rows_are_refused_by_name(optimizer, message):
    with pytest.raises(ValueError, match=f"(?s)'table'.*({message}).*multi_transform"):
        train(losses, optimizer, params_of(LARGE), [batch_of(0, 8, LARGE)], sparse=["table"])


def test_bad_input():
    with pytest.raises(ValueError, match=r"'tabel'.*nearest paths are:\s+table\s+w"):
        train(losses, SGD, params_of(SMALL), [], sparse=["tabel"])
    with pytest.raises(TypeError, match="sparse=True"):
        train(losses, SGD, params_of(SMALL), [], sparse=True)
    rows = functools.partial(dpjax.SparseRows, num_rows=3)
    with pytest.raises(ValueError, match=r"indices of shape \(2,\) and values of shape \(3,\)"):
        rows([0, 1], np.ones(3)).to_dense()
    with pytest.raises(ValueError, match="indices holds .* 1099511627776"):
        rows([2**40], np.ones(1)).to_dense()


@pytest.mark.drill
def test_the_example_learns_the_same_sparse_and_dense():
    output = succeed("-n", 2, "examples/embeddings.py", "--epochs", 1, cwd=ROOT, XLA_FLAGS="")
    before, sparse, dense = map(float, re.findall(r"held-out RMSE ([\d.]+)", output))
    assert abs(sparse - dense) < 2e-4 and sparse < before - 0.08
