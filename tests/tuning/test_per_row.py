"""Results that are returned row by row, and state that each row carries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpjax
from dpjax import Output, PerRow
from dpjax._inspect.hlo import collectives_of, parse
from tests.oracle import assert_close, mesh_of, mine, normal

W = normal(0, 3, 3)


def cell(w, x, carry):
    hidden = jnp.tanh((carry[0] + x) @ w)
    return (hidden**2).mean(), (hidden, carry[1] + 1)


def loss_fn(w, x, ctx):
    loss, carry = cell(w, x, ctx.model_state["carry"].values)
    metrics = {"rows": PerRow({"hidden": carry[0], "sign": x[:, 0] > 0}), "mean": x.mean()}
    return Output(loss, None, metrics, {"carry": PerRow(carry), "total": x.sum()})


def first_carry(rows):
    return normal(1, rows, 3), np.arange(rows, dtype=np.int32)


def built(rows, devices=4, **options):
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.5), mesh=mesh_of(devices), **options)
    return init(W, model_state={"carry": PerRow(first_carry(rows)), "total": 0.0}), step


def carry_of(state):
    sharding = jax.NamedSharding(state.step.sharding.mesh, jax.P())
    return jax.jit(lambda x: x, out_shardings=sharding)(state.model_state["carry"].values)


def check(state, step, xs, batches):
    w, carry = W, first_carry(len(xs[0]))
    for x, batch in zip(xs, batches, strict=True):
        own = tuple(c[: len(x)] for c in carry)
        grad, new = jax.grad(cell, has_aux=True)(w, x, own)
        w, carry = w - 0.5 * grad, jax.tree.map(lambda a, b: np.r_[a, b[len(a) :]], new, carry)
        state, metrics = step(state, batch)
        assert_close(metrics["rows"], {"hidden": new[0], "sign": x[:, 0] > 0})
        assert_close((state.params, carry_of(state), metrics["mean"]), (w, carry, x.mean()))
    return state


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize(("rows", "accumulate"), [(10, 2), (8, 1)])
def test_rows_keep_their_values_through_a_short_batch(rows, accumulate):
    state, step = built(rows, accumulate=accumulate)
    data, mesh = normal(2, 2 * rows + 3, 3), mesh_of(4)
    check(state, step, np.split(data, [rows, 2 * rows]), dpjax.batches(data, rows, mesh=mesh))


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize("rows", [8, 7])
def test_processes_with_uneven_shares(rows):
    xs = [normal(seed, rows, 3) for seed in (2, 3)]
    check(*built(rows, shard_params=True, skip_nonfinite=True), xs, map(mine, xs))


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 13), st.sampled_from([1, 3, 4]), st.integers(1, 3))
def test_any_split(rows, devices, accumulate):
    xs = [normal(2, rows, 3), normal(3, rows, 3), normal(4, -(-rows // 2), 3)]
    check(*built(rows, devices, accumulate=accumulate), xs, xs)


@pytest.mark.several
@pytest.mark.everywhere
def test_a_process_that_runs_short_does_not_shift_the_others_rows():
    world = dpjax.init()
    init, step = dpjax.make_train_step(
        lambda w, x, ctx: Output(w * x, model_state=PerRow(ctx.model_state.values + x)),
        optax.sgd(1),
    )
    loader = [np.full(rows, 1.0 + world.rank) for rows in (4, 1 if world.is_main else 4)]
    state = init(0.0, model_state=PerRow(np.zeros(8)))
    for batch in dpjax.shard_batches(loader):
        state, _ = step(state, batch)
    own = np.concatenate([x.data for x in state.model_state.values.addressable_shards])
    assert own.tolist() == ([2, 1, 1, 1] if world.is_main else [4] * 4)
    with pytest.raises(ValueError, match="cannot be matched"):
        step(state, dpjax.shard(np.ones(2)))


def test_a_carry_that_divides_evenly_is_never_sent():
    def carrying(w, x, ctx):
        return Output(w * x, model_state=PerRow(ctx.model_state.values + x))

    init, step = dpjax.make_train_step(carrying, optax.sgd(1.0))
    x = np.ones((16, 1000))
    program = step.lower(init(0.0, model_state=PerRow(x)), x).compile().as_text()
    assert sum(c.nbytes for c in collectives_of(parse(program))) < 100


@pytest.mark.slow
def test_a_checkpoint_moves_to_another_number_of_devices(tmp_path):
    state, step = built(8)
    state, _ = step(state, normal(2, 8, 3))
    dpjax.Checkpoints(tmp_path).save(state)
    other, _ = built(8, 3)
    expected = cell(W, normal(2, 8, 3), first_carry(8))[1]
    assert_close(carry_of(dpjax.Checkpoints(tmp_path).restore(other)), expected)


def test_a_nan_in_one_rows_carry_skips_the_step_everywhere():
    def carrying(w, x, ctx):
        return Output(w * x, model_state=PerRow(ctx.model_state.values + jnp.log(x)))

    init, step = dpjax.make_train_step(carrying, optax.sgd(1.0), skip_nonfinite=True)
    state, metrics = step(init(0.0, model_state=PerRow(np.ones(8))), np.arange(7.0, -1, -1))
    assert metrics["skipped"] and (state.model_state.values == 1).all()
    assert not any(shard.data for shard in state.params.addressable_shards)


def test_rows_carry_random_keys():
    def splitting(w, x, ctx):
        keys = jax.vmap(lambda key: jax.random.split(key)[0])(ctx.model_state.values)
        return Output(w * x, model_state=PerRow(keys))

    init, step = dpjax.make_train_step(splitting, optax.sgd(1.0))
    keys = jax.random.split(jax.random.key(0), 8)
    state, _ = step(init(0.0, model_state=PerRow(keys)), np.ones(8))
    expected = jax.vmap(lambda key: jax.random.split(key)[0])(keys)
    assert_close(*map(jax.random.key_data, (state.model_state.values, expected)), 0)


@pytest.mark.slow
@pytest.mark.everywhere
def test_evaluate_predict_and_value_and_grad():
    (state, _), x, mesh = built(8), normal(2, 13, 3), mesh_of(4)
    hidden = np.concatenate(
        [cell(W, x[:8], first_carry(8))[1][0], cell(W, x[8:], (normal(1, 8, 3)[:5], 0))[1][0]]
    )
    scores = dpjax.evaluate(loss_fn, state, dpjax.batches(x, 8, mesh=mesh))
    assert_close(
        scores,
        {
            "loss": (hidden**2).mean(),
            "mean": x.mean(),
            "rows": {"hidden": hidden, "sign": x[:, 0] > 0},
        },
    )
    assert_close(
        dpjax.predict(lambda w, x: PerRow(x @ w), state, dpjax.batches(x, 13, mesh=mesh)), x @ W
    )
    with pytest.raises(ValueError, match="values for 8 rows, and this batch has 13"):
        dpjax.evaluate(loss_fn, state, dpjax.batches(x, 13, mesh=mesh))
    given = {"carry": PerRow(first_carry(13)), "total": 0.0}
    out, grad = dpjax.value_and_grad(loss_fn, mesh=mesh)(W, mine(x), model_state=given)
    expected, carry = jax.grad(cell, has_aux=True)(W, x, first_carry(13))
    assert_close((grad, out.model_state["carry"].values), (expected, carry))
    assert_close(out.metrics["rows"]["hidden"], carry[0])


@pytest.mark.slow
def test_inside_the_users_jit_and_check():
    (state, step), x = built(7), normal(2, 7, 3)
    check(state, jax.jit(step), [x], [x])
    given = {"carry": PerRow(first_carry(7)), "total": 0.0}
    dpjax.testing.assert_matches_single_device(loss_fn, optax.sgd(0.1), W, x, model_state=given)


@pytest.mark.parametrize(
    ("values", "words"),
    [(lambda x: x.sum(), "one value for each row"), (lambda x: x.T, "along the first axis")],
)
def test_a_metric_without_rows_is_refused(values, words):
    init, step = dpjax.make_train_step(
        lambda w, x: Output(w * x, metrics={"m": PerRow(values(x))}), optax.sgd(1.0)
    )
    with pytest.raises(ValueError, match=rf"metrics\['m'\].*{words}"):
        step(init(0.0), np.ones((16, 2)))


def test_a_carry_that_does_not_fit_is_refused():
    state, step = built(8)
    with pytest.raises(ValueError, match="values for 8 rows, and this batch has 9"):
        step(state, normal(2, 9, 3))
    with pytest.raises(ValueError, match="do not fit one batch"):
        dpjax.make_train_step(loss_fn, optax.sgd(1))[0](W, model_state=PerRow([W, np.ones(2)]))


def test_a_carry_that_is_not_marked_is_pointed_out():
    def unmarked(w, x, ctx):
        return Output(w * x, model_state=ctx.model_state + x)

    init, step = dpjax.make_train_step(unmarked, optax.sgd(1.0))
    with pytest.warns(UserWarning, match="plain jit.*dpjax.PerRow"):
        state, _ = step(init(0.0, model_state=np.zeros(16)), np.arange(16.0))
    assert_close(state.model_state, np.arange(16.0))
