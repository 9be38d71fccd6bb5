"""Lookups in a sharded table, and its lazy update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dpjax
from tests.oracle import assert_close, mesh_of, normal, train, train_plainly
from tests.sharded.test_training import CLIPPED, whole

ROWS = 240
LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0.5),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "one by one": lambda table, ids: lax.map(lambda i: table[i], ids.ravel()).reshape(-1, 3, 4),
    "parts of rows": lambda table, ids: table[ids, :2].repeat(2, -1) * table[ids, 3][..., None],
    "positions": lambda table, ids: table[ids] + table[58:64:2],
    "in bfloat16": lambda table, ids: (
        lax.stop_gradient(table).astype(jnp.bfloat16)[ids] * table[ids]
    ),
}


def looking_up(lookup):
    return lambda p, ids: (jnp.sin(lookup(p["table"], ids)) @ p["out"]).mean()


def start(rows=ROWS):
    return {"table": normal(0, rows, 4), "out": normal(1, 4, 12)}


def ids_of(seed, low=0, high=ROWS):
    return np.random.default_rng(seed).integers(low, high, size=(13, 3))


@pytest.fixture(autouse=True)
def several_rounds(monkeypatch):
    monkeypatch.setattr("dpjax._partition.shards.lookup.round_size", lambda *_: 2)


def check(loss_fn, params, batches, optimizer=CLIPPED, **options):
    options = {"mesh": mesh_of(4), "shard_params": True} | options
    state, losses = train(loss_fn, optimizer, params, batches, **options)
    assert_close((whole(state.params), losses), train_plainly(loss_fn, optimizer, params, batches))
    return state


@pytest.mark.parametrize("rows", [ROWS, ROWS + 1], ids=["by rows", "by columns"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_with_repeated_skewed_and_wild_ids(name, rows):
    batches = [ids_of(0, high=9), ids_of(1, -2 * ROWS, 2 * ROWS)]
    check(looking_up(LOOKUPS[name]), start(rows), batches, shard_params=2)


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard_params": False, "shard_optimizer": True},
        {"shard_params": 2, "accumulate": 2, "skip_nonfinite": True},
    ],
    ids=["params", "optimizer", "hybrid"],
)
def test_a_sparse_table_is_sharded_with_its_state(options):
    if mesh_of(4).size % (options.get("shard_params") or 1):
        pytest.skip("the job's devices make no such groups")
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.5))
    batches = [ids_of(0), ids_of(1, high=9), ids_of(2, -ROWS, 2 * ROWS)]
    state = check(
        looking_up(LOOKUPS["take"]), start(), batches, optimizer, sparse="table", **options
    )
    tables = [x for x in jax.tree.leaves(state) if x.shape == (ROWS, 4)]
    assert len(tables) == 2 and not any(x.is_fully_replicated for x in tables)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, 24, ROWS + 1], ids=["long", "short", "uneven"])
def test_momentum_moves_only_the_rows_with_a_gradient(rows):
    loss_fn, optimizer = looking_up(LOOKUPS["index"]), optax.sgd(0.5, 0.9)
    params, batches = start(rows), [ids_of(0, 0, 16), ids_of(1, 8, 24)]
    options = {"mesh": mesh_of(4), "shard_params": True, "sparse": "table"}
    state, _ = train(loss_fn, optimizer, params, batches, **options)
    first, both = (train_plainly(loss_fn, optimizer, params, x)[0] for x in (batches[:1], batches))
    moved = np.isin(np.arange(rows), batches[1])[:, None]
    assert_close(state.params["table"], np.where(moved, both["table"], first["table"]))


@pytest.mark.slow
def test_state_with_one_number_for_each_row():
    def update(grads, sums, _):
        sums = jax.tree.map(lambda g, total: total + (g**2).mean(1), grads, sums)
        return jax.tree.map(lambda g, total: -g / jnp.sqrt(total)[:, None], grads, sums), sums

    by_row = optax.GradientTransformation(
        lambda params: jax.tree.map(lambda w: jnp.ones(len(w)), params), update
    )
    check(looking_up(LOOKUPS["index"]), start(), [ids_of(0), ids_of(1)], by_row, sparse="table")


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [["table"], []])
def test_no_collective_or_temporary_grows_with_the_table(sparse):
    def compiled(rows):
        options = {"mesh": mesh_of(4), "shard_params": True, "sparse": sparse}
        init, step = dpjax.make_train_step(looking_up(LOOKUPS["index"]), optax.sgd(1.0), **options)
        state = jax.eval_shape(lambda: init(lambda: start() | {"table": jnp.ones((rows, 4))}))
        sizes = sorted(x.nbytes for x in step.explain(state, ids_of(0))._collectives)
        memory = step.lower(state, ids_of(0)).compile().memory_analysis().temp_size_in_bytes
        return sizes, memory if sparse else None

    assert compiled(1 << 16) == compiled(1 << 30)


def test_a_leaf_as_long_as_a_table_is_cut_like_any_other():
    init, _ = dpjax.make_train_step(
        lambda p, ids: p["kind"][ids], optax.adam(0.1), sparse=["kind"], shard_params=True
    )
    state = init({"kind": np.zeros((7, 24)), "layers": np.zeros((7, 24, 24))})
    for x in state.params["layers"], state.opt_state[0].mu["layers"]:
        assert x.addressable_data(0).size == x.size // jax.device_count()
