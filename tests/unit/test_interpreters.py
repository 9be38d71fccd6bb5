"""Each interpreter on small jaxprs. That of the row axis has a file of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import own_shard
from dpjax._embeddings.optimizer_check import check_optimizer
from dpjax._embeddings.row_grads import grad_with_rows
from dpjax._embeddings.tables import count_lookups
from dpjax._jaxpr.control_flow import Dependence
from dpjax._jaxpr.grad_order import origins
from dpjax._jaxpr.interpret import as_function, bind, interpret
from dpjax._jaxpr.primitives import Trait, equations, has
from dpjax._jaxpr.taint import Taint, Taints
from dpjax._partition.shards.gatherer import Gatherer
from dpjax._partition.shards.optimizer import update_on_shards
from dpjax._schedule.layers import Stacks, run_with_layers
from dpjax._step.options import Options
from dpjax._step.plan import plan_step
from dpjax._step.update.apply import apply_if
from tests.oracle import assert_close, mesh_of, normal

pytestmark = pytest.mark.interpreters


def with_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


def with_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: jax.vjp(fn, *args), lambda back, cotangent: back(cotangent))
    return wrapped


def in_cond(fn):
    return lambda *args: lax.cond(jnp.bool_(True), fn, fn, *args)


def in_scan(fn):
    return lambda *args: jax.tree.map(lambda x: x[0], lax.map(lambda _: fn(*args), jnp.ones(2)))


PLAIN = [lambda fn: fn, jax.jit, jax.checkpoint]
WRAPPERS = [*PLAIN, with_jvp, with_vjp, in_cond, in_scan]


def test_interpreting_with_bind_changes_nothing():
    for wrap in WRAPPERS:
        jaxpr = jax.make_jaxpr(wrap(lambda x: jnp.sin(x) + np.arange(3)))(jnp.ones(3))
        assert_close(interpret(jaxpr, [jnp.zeros(3)], bind), [np.arange(3)])
        assert lax.sin_p in [eqn.primitive for eqn in equations(jaxpr)]


def test_dependence_goes_through_calls_and_branches():
    for wrap in WRAPPERS:
        jaxpr = jax.make_jaxpr(wrap(lambda a, b, c: (a * b, -c)))(1.0, 1.0, 1.0)
        assert Dependence().run(jaxpr, [1, 2, 4]) == [3, 4]


def test_dependence_goes_round_loops():
    def loops(a, b, c, limit):
        scanned, _ = lax.scan(lambda x, _: ((x[1], x[2], x[2]), None), (a, b, c), length=5)
        return scanned[0], lax.while_loop(lambda x: x < limit, lambda x: x + a, b)

    assert Dependence().run(jax.make_jaxpr(loops)(1.0, 1.0, 1.0, 1.0), [1, 2, 4, 8]) == [7, 11]


@pytest.mark.parametrize(
    ("fn", "has", "lacks"),
    [
        (lambda x, m: lax.psum(x, "data"), Taint.SUMMED_PADDING, Taint.DEVICE),
        (lambda x, m: lax.psum(x * m, "data"), Taint.SUMMED, Taint.SUMMED_PADDING),
        (lambda x, m: lax.pmax(x, "data"), Taint.DATA, Taint.SUMMED | Taint.DEVICE),
        (lambda x, m: lax.all_gather(x, "data"), Taint.GATHERED, Taint.DEVICE),
        (lambda x, m: lax.ppermute(x, "data", [(0, 1)]), Taint.GATHERED | Taint.DEVICE, Taint.MASK),
        (lambda x, m: lax.psum_scatter(x, "data"), Taint.SUMMED_PADDING | Taint.DEVICE, Taint.MASK),
    ],
)
def test_taints_after_a_collective(fn, has, lacks):
    for wrap in WRAPPERS:
        jaxpr = jax.make_jaxpr(wrap(fn), axis_env=[("data", 2)])(jnp.ones(2), jnp.ones(2))
        (taint,) = Taints().run(jaxpr, [Taint.DATA | Taint.DEVICE, Taint.MASK | Taint.DEVICE])
        assert has in taint and not lacks & taint


def test_gradients_are_ordered_by_their_last_real_work():
    def loss(params, x):
        params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        for name in "cab":
            x = jnp.tanh(x @ params[name])
        return x.sum()

    for wrap in PLAIN:
        jaxpr = jax.make_jaxpr(jax.grad(wrap(loss)))(dict.fromkeys("abc", jnp.eye(2)), jnp.eye(2))
        a, b, c = origins(jaxpr)
        assert b.time < a.time < c.time and not (a.stack or b.stack or c.stack)


@pytest.mark.parametrize("pipeline", [True, False])
def test_a_stacked_gradient_passes_through_a_function_layer_by_layer(pipeline):
    def loss(layers):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.ones(2), layers)[0].sum()

    layers, earlier = normal(0, 3, 2, 2), normal(1, 3, 2, 2)
    jaxpr = jax.make_jaxpr(jax.jit(jax.grad(loss)))(layers)
    (origin,) = origins(jaxpr)
    scan, place = origin.stack
    stacks = Stacks({0: place}, {0: jnp.float32}, lambda sums: {0: sums[0].T})
    (found,) = run_with_layers(jaxpr, [layers], {scan: stacks}, {0: earlier}, pipeline)
    assert_close(found, (jax.grad(loss)(layers) + earlier).swapaxes(1, 2))


def test_repeated_equations_share_a_derivative_and_leave_the_program_as_it_was():
    def loss(w, x):
        for number in range(10):
            with jax.named_scope(f"layer_{number}"):
                x = jnp.tanh(x @ w if number % 2 else w @ x) ** (2 + number % 2) + number / 9
        return x.sum()

    args = normal(0, 2, 2), normal(1, 2, 2)
    grad = jax.grad(lambda *args: as_function(jax.make_jaxpr(loss)(*args))(*args)[0])
    assert_close(jax.jit(grad)(*args), jax.jit(jax.grad(loss))(*args))

    def products(fn):
        eqns = jax.make_jaxpr(fn)(*args).eqns
        return [str(e.source_info.name_stack) for e in eqns if e.primitive is lax.dot_general_p]

    assert products(grad) == products(jax.grad(loss))


@pytest.mark.slow
def test_row_gradients_equal_the_dense_one():
    def loss(params, ids):
        table = params["table"].astype(jnp.float32)
        return (jnp.sin(table[ids]) @ params["w"]).sum() + (table[2:4] ** 2).sum()

    args = {"table": normal(0, 9, 2), "w": normal(1, 2)}, np.array([3, 8, 3])
    for wrap, rows in [*((wrap, 5) for wrap in PLAIN), (in_scan, 10)]:
        jaxpr = jax.make_jaxpr(wrap(loss))(*args)
        assert count_lookups(jaxpr, args, {"['table']": "table"}) == ({"['table']": rows}, ())
        plain = ["['table']"], (), Gatherer(), None
        grads, _ = grad_with_rows(jaxpr, lambda out: (out[0], None), args, *plain)
        found = {"table": grads["['table']"].to_dense(), "w": grads["['w']"]}
        assert_close(found, jax.grad(loss)(*args))


def test_a_table_that_is_used_otherwise_has_no_row_gradient():
    for fn in (lambda t: (t @ t).sum(), lambda t: t[:, 0].sum(), with_vjp(lambda t: t[0].sum())):
        counts, notes = count_lookups(jax.make_jaxpr(fn)(jnp.eye(3)), (jnp.eye(3),), {"": "table"})
        assert not counts and "dense gradient" in notes[0]


def check_rows(change):
    def update(grads, params, state):
        return params - change(grads), state

    return check_optimizer(optax.trace(0.9), update, jnp.ones((9, 2)), {"": "t"}, {"": 4}, {"": 2})


def test_an_update_that_treats_rows_one_by_one_passes():
    for wrap in (*PLAIN, with_jvp, with_vjp, in_cond):
        assert check_rows(wrap(lambda g: jax.nn.relu(g) / g.max(1, keepdims=True))) == ([""], True)
        # A norm needs all touched rows at once, so they cannot go in chunks.
        assert check_rows(wrap(lambda g: g / (g**2).sum())) == ([""], False)


def test_an_update_that_mixes_rows_is_refused():
    def with_a_fill(g):
        return g / jnp.take(g, jnp.array([0, 9]), axis=1, fill_value=1.0).sum()

    for change in (
        with_a_fill,
        lambda g: g / (g + 1).sum(),
        lambda g: g - g.mean(),
        lambda g: g.cumsum(0),
    ):
        for wrap in (*PLAIN, with_jvp):
            with pytest.raises(ValueError, match="cannot be updated row by row"):
                check_rows(wrap(change))


@pytest.mark.parametrize(
    "change",
    [
        lambda g: g / (g.min() - 9) + jnp.linalg.norm(g),
        jax.checkpoint(with_vjp(jax.nn.relu)),
        in_cond(lambda g: g * (g > 9).any() + g.max()),
        jnp.cumsum,
    ],
)
def test_an_update_on_shards_gathers_once(change):
    """The gradient if `change` needs all of it, and otherwise the new parameters."""

    def apply(grads, params, state):
        return params - change(grads), optax.TraceState(state.trace + grads)

    grads, params, mesh = -abs(normal(0, 7)), normal(1, 7), mesh_of(4)
    plan = plan_step(Options(mesh, shard_optimizer=True), params, optax.trace(1))

    def run(grads, params):
        shard = own_shard(grads, None, Groups(4))
        return update_on_shards(apply, plan.topology.link, plan.sharding, plan.limits, ())(
            shard, params, optax.TraceState(shard)
        )[0]

    run = jax.jit(
        jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    )
    assert_close(run(grads, params), params - change(grads))
    found = equations(run.trace(grads, params).jaxpr)
    assert sum(has(eqn, Trait.ALL_GATHER) for eqn in found) == 1


def test_a_guarded_update_keeps_or_replaces_every_result():
    def fn(a, b, c):
        return a + 1, 2 * (a + 1) + b, b

    old = jnp.ones(2), jnp.zeros(2), jnp.full(2, 5.0)
    assert_close(apply_if(jnp.bool_(True), fn, *old), fn(*old))
    assert_close(apply_if(jnp.bool_(False), fn, *old), old)
