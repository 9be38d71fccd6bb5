"""The planner, on shapes alone."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._core.placement import FLATTENED, REPLICATED, Split
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.maximum import Max
from dpjax._reducers.powersgd import PowerSGDReducer
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.sparse_rows import SparseAllReduce
from dpjax._step.options import Options
from dpjax._step.plan import Update, plan_step, uncompressed, with_lookups
from tests.oracle import mesh_of


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


PARAMS = {
    "table": array(1000, 16),
    "w": array(30, 32),
    "odd": array(7),
    "tiny": array(3),
    "complex": array(64, 64, dtype="complex64"),
    "_overwrite_with_gradient": {"history": array(64, 64)},
}
EXACT, BF16 = AllReduce(), AllReduce(jnp.bfloat16)


def plan_of(params=PARAMS, **options):
    return plan_step(Options(mesh_of(4), **options).checked(), params, optax.adam(1))


@pytest.mark.parametrize(
    ("options", "name", "reducer", "update"),
    [
        ({}, "w", EXACT, Update.DENSE),
        ({"compression": "bf16"}, "w", BF16, Update.DENSE),
        ({"compression": "bf16"}, "complex", EXACT, Update.DENSE),
        ({"compression": dpjax.PowerSGD(2)}, "w", PowerSGDReducer(2), Update.DENSE),
        ({"compression": dpjax.PowerSGD(9)}, "w", EXACT, Update.DENSE),
        ({"compression": dpjax.PowerSGD(2)}, "odd", EXACT, Update.DENSE),
        ({"compression": "bf16", "sparse": "table"}, "table", SparseAllReduce(), Update.LAZY),
        ({"shard_optimizer": True}, "odd", ReduceScatter(), Update.ON_SHARDS),
        ({"shard_optimizer": True, "compression": "bf16"}, "tiny", BF16, Update.DENSE),
        (
            {"shard_optimizer": True, "compression": dpjax.PowerSGD(2)},
            "w",
            PowerSGDReducer(2),
            Update.ON_SHARDS,
        ),
    ],
)
def test_how_a_leaf_is_reduced_and_updated(options, name, reducer, update):
    leaf = plan_of(**options).params[f"['{name}']"]
    assert (leaf.reducer, leaf.update, leaf.placement) == (reducer, update, REPLICATED)


def test_fp8_scales_are_overwritten_unless_the_released_meaning_is_asked_for():
    path = "['_overwrite_with_gradient']['history']"
    leaf = plan_of(compression=dpjax.PowerSGD(1)).params[path]
    assert (leaf.reducer, leaf.update) == (Max(), Update.OVERWRITE)
    assert plan_of(global_batch=False).params[path].update is Update.DENSE


def test_the_optimizers_state_is_cut_along_the_first_axis_that_divides():
    adam = plan_of(shard_optimizer=True).opt_state[0]
    placements = [adam.mu[name].placement for name in ("table", "w", "odd", "tiny")]
    assert placements == [Split(0), Split(1), FLATTENED, REPLICATED]
    assert adam.count.placement == REPLICATED and plan_of().opt_state is None


def test_lookups_decide_how_a_table_is_reduced():
    def table(lookups):
        leaf = with_lookups(plan_of(sparse="table", accumulate=2), lookups).params["['table']"]
        return leaf.reducer, leaf.update

    assert table({"['table']": 62}) == (SparseAllReduce(), Update.LAZY)
    assert table({"['table']": 63}) == (EXACT, Update.LAZY)  # 8 parts gather over half the rows.
    assert table({}) == (EXACT, Update.DENSE)


def test_a_line_search_gets_whole_exact_gradients():
    plan = uncompressed(plan_of(shard_optimizer=True, compression="fp16"))
    assert {leaf.reducer for leaf in plan.params.values()} == {EXACT, Max()}


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=12))
def test_init_stores_each_leaf_as_planned(shapes):
    params = [array(*shape) for shape in shapes]
    init, _ = dpjax.make_train_step(None, optax.adam(1), mesh=mesh_of(4), shard_optimizer=True)
    state = init([jnp.zeros(shape) for shape in shapes])
    leaves = jax.tree.leaves(plan_of(params, shard_optimizer=True).opt_state)
    for leaf, x in zip(leaves, jax.tree.leaves(state.opt_state), strict=True):
        share = 1 if leaf.placement == REPLICATED else 4
        assert x.addressable_data(0).size == -(-leaf.like.size // share)
