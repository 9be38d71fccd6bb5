"""Decoding loops under `predict`: their samples, their keys, and where weights are gathered."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.interpreters import partial_eval

import dpjax
from benchmarks.workloads import sampler
from dpjax._execute import evaluate, inference
from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.primitives import inner_jaxprs
from tests.oracle import Compilations, assert_close, mesh_of, mine, normal, train_plainly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, BF16 = 7, jnp.bfloat16
SHAPES = sampler.shapes(layers=2, width=16, inner=24, keys=8, vocabulary=12)
PROMPTS = np.random.default_rng(0).integers(1, 12, size=(13, 3))


def decoder():
    seeds = iter(range(99))
    return jax.tree.map(lambda x: normal(next(seeds), *x.shape) / 2, SHAPES)


def state_of(params, **options):
    return dpjax.make_train_step(None, optax.sgd(0.1), mesh=mesh_of(4), **options)[0](params)


def batches(data, size):
    return dpjax.batches(data, size, mesh=mesh_of(4))


def operations(fn, state, rows):
    """Each equation of `predict`'s program, with whether it lies in a loop."""
    run = evaluate._Run(inference.PREDICTING, fn, state, True, None, None)
    traced, report = run.function.trace((run.given, np.uint32(0), np.uint32(0)), mine(rows))
    assert report.is_split

    def walk(jaxpr, in_loop):
        for eqn in open_jaxpr(jaxpr).eqns:
            yield eqn, in_loop
            for inner in inner_jaxprs(eqn):
                yield from walk(inner, in_loop or eqn.primitive in (lax.scan_p, lax.while_p))

    jaxpr = open_jaxpr(traced.jaxpr)
    return list(walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], False))


def gathered(found):
    """The bytes of the weights that are gathered outside loops, and of those inside."""
    totals = [0, 0]
    for eqn, in_loop in found:
        if eqn.primitive is lax.all_gather_p and "dpjax_params" in str(eqn.source_info.name_stack):
            totals[in_loop] += eqn.outvars[0].aval.size * eqn.outvars[0].aval.dtype.itemsize
    return tuple(totals)


@pytest.mark.parametrize(
    ("loop", "shard_params"),
    [
        pytest.param("while_loop", True, marks=pytest.mark.everywhere),
        ("while_loop", False),
        ("scan", 2),
        pytest.param("fori_loop", True, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.slow
def test_a_decoder_gives_the_samples_of_one_device(loop, shard_params):
    sample = functools.partial(sampler.sample, count=40, head=4, loop=loop, dtype=jnp.float32)
    expected = jax.jit(sample)(decoder(), PROMPTS, jax.random.key(KEY))
    ends = (expected != sampler.END).sum(1)
    assert len(set(ends.tolist())) > 4  # So the devices would leave the loop at different times.

    def fn(params, prompts, ctx):
        return sample(params, prompts, ctx.key)

    state = state_of(decoder(), shard_params=shard_params)
    samples = dpjax.predict(fn, state, batches(PROMPTS, 16), key=jax.random.key(KEY))
    np.testing.assert_array_equal(samples, expected)


@pytest.mark.slow
def test_a_loop_that_is_mapped_over_keys_samples_a_group_for_each_row():
    def sample(w, x, key):
        def one(carry):
            key, own = jax.random.split(carry[0])
            return key, carry[1] + jax.random.categorical(own, x @ w) + 1

        return lax.while_loop(lambda carry: carry[1].min() < 9, one, (key, jnp.zeros(len(x))))[1]

    def group(w, x, key):
        return jax.vmap(sample, (None, None, 0), 1)(w, x, jax.random.split(key, 6))

    w, x, key = normal(0, 16, 8) / 8, normal(1, 13, 16), jax.random.key(KEY)
    state = state_of(w, shard_params=True)
    samples = dpjax.predict(lambda w, x, ctx: group(w, x, ctx.key), state, batches(x, 16), key=key)
    np.testing.assert_array_equal(samples, jax.jit(group)(w, x, key))


@pytest.mark.parametrize("loop", ["while_loop", "scan", "fori_loop"])
def test_a_decoder_gathers_each_weight_once_and_keeps_its_own_rows(loop):
    def fn(params, prompts, ctx):
        return sampler.sample(params, prompts, ctx.key, count=5, head=4, loop=loop)

    state = state_of(decoder(), shard_params=True)
    found = operations(fn, state, PROMPTS)
    sharded = [
        (k, x) for k, x in jax.tree.leaves_with_path(state.params) if not x.is_fully_replicated
    ]
    once = sum(x.size * (4 if "norm" in str(path) else 2) for path, x in sharded)
    assert len(sharded) >= 9 and gathered(found) == (once, 0)
    heads = [eqn.outvars[0].aval.shape for eqn, _ in found if eqn.primitive is lax.dot_general_p]
    rows = {shape[0] for shape in heads if shape[1:] == (12,)}
    assert len(rows) == 1 and rows.pop() < len(PROMPTS)
    assert not any(eqn.primitive is lax.all_to_all_p for eqn, _ in found)


def layer(x, w):
    return jnp.tanh(x.astype(BF16) @ w.astype(BF16)).astype(jnp.float32)


def scanned(w, x):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


def indexed(w, x):
    return lax.fori_loop(0, len(w), lambda i, x: layer(x, w[i]), x)


def unrolled(w, x):
    return functools.reduce(layer, [w[0], w[1].T, *w[2:]], x)


def in_a_branch(w, x):
    return lax.cond(x.max() > 0, lambda: jax.checkpoint(jax.jit(scanned))(w, x), lambda: -x)


def until(fn, x):
    """A loop that ends by the values of all rows."""

    def goes_on(carry):
        return (carry[0] < 3) & (abs(carry[1]).max() > 0.1)

    return lax.while_loop(goes_on, lambda c: (c[0] + 1, fn(c[1])), (0, x))[1]


def thrice(fn, x):
    return lax.fori_loop(0, 3, lambda _, x: fn(x), x)


def carried(w, x):
    def one(carry):
        return carry[0] + 1, carry[1], scanned(*carry[1:])

    return lax.while_loop(lambda carry: carry[0] < 3, one, (0, w, x))[2]


def around(loop, model):
    return lambda w, x: loop(functools.partial(model, w), x)


def after_a_prefill(w, x):
    w = w.astype(BF16)
    return until(functools.partial(scanned, w), scanned(w, x))


def loops_in_layers(w, x):
    return lax.scan(lambda x, w: (thrice(lambda x: layer(x, w), x), None), x, w)[0]


STACK = 4 * 16 * 16
# The function, and the bytes that it gathers outside loops and inside them.
PLACES = {
    "unrolled layers in a scan": (around(thrice, unrolled), 2 * STACK, 0),
    "indexed layers in a scan": (around(thrice, indexed), 2 * STACK, 0),
    "indexed layers in a while_loop": (around(until, indexed), 2 * STACK, 0),
    "calls in a branch": (around(until, in_a_branch), 2 * STACK, 0),
    "in the carry": (carried, 2 * STACK, 0),
    "cast first, with a prefill": (after_a_prefill, 2 * STACK, 0),
    "two loops": (
        lambda w, x: around(until, scanned)(w, around(thrice, scanned)(w, x)),
        2 * STACK,
        0,
    ),
    "rescaled before the loop": (lambda w, x: around(until, scanned)(w / 2, x), 2 * STACK, 0),
    "float32 outside": (lambda w, x: around(thrice, scanned)(w, x) + (w**2).mean(), 2 * STACK, 0),
    "float32 inside": (around(until, lambda w, x: scanned(w, x @ w[0])), 4 * STACK, 0),
    "rescaled inside": (around(until, lambda w, x: scanned(w * 0.3, x)), 4 * STACK, 0),
    "a loop for each row": (jax.vmap(around(until, scanned), (None, 0)), 2 * STACK, 0),
    "only scanned layers": (scanned, 0, 2 * STACK // 4),
    "only indexed layers": (indexed, 0, 2 * STACK // 4),
    "a loop in each layer": (loops_in_layers, 0, 2 * STACK // 4),
}


@pytest.mark.parametrize("name", PLACES)
def test_weights_are_gathered_before_the_loop_and_after_the_cast(name):
    fn, *expected = PLACES[name]
    w, x = normal(0, 4, 16, 16) / 3, normal(1, 13, 16)
    state = state_of(w, shard_params=True)
    assert gathered(operations(fn, state, x)) == tuple(expected)
    assert_close(dpjax.predict(fn, state, batches(x, 16)), jax.jit(fn)(w, x), 0.02)


def test_weights_that_would_not_fit_whole_are_gathered_layer_by_layer(monkeypatch):
    state = state_of(normal(0, 4, 16, 16), shard_params=True)
    monkeypatch.setattr(inference, "memory_of", lambda _: 2 * STACK)
    found = operations(around(thrice, scanned), state, normal(1, 13, 16))
    assert gathered(found) == (0, 2 * STACK // 4)


@pytest.mark.slow
def test_a_table_that_is_most_of_the_model_stays_sharded_in_a_scan():
    def fn(params, ids):
        def cell(x, ids):
            return layer(x + params["table"][ids], params["w"]), None

        return lax.scan(cell, jnp.zeros((len(ids), 16)), ids.T)[0]

    params = {"table": normal(0, 256, 16), "w": normal(1, 16, 16)}
    state = state_of(params, shard_params=True)
    assert gathered(operations(fn, state, PROMPTS)) == (2 * 16 * 16, 0)
    assert_close(dpjax.predict(fn, state, batches(PROMPTS, 16)), jax.jit(fn)(params, PROMPTS), 0.02)


def noise(params, x, ctx):
    return {
        "key": jax.random.normal(ctx.key, x.shape),
        "rows": jax.vmap(jax.random.normal)(ctx.row_keys),
    }


@pytest.mark.slow
@pytest.mark.everywhere
def test_draws_follow_the_key_or_else_the_state():
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(0.1), mesh=mesh_of(4))
    state, x, key = init(1.0), np.arange(13.0), jax.random.key(KEY)
    first = dpjax.predict(noise, state, batches(x, 8), key=key)
    assert_close(first["key"][:8], jax.random.normal(key, (8,)))
    unkeyed = dpjax.predict(noise, state, batches(x, 8))
    state, _ = step(state, mine(x))
    with Compilations() as compiled:
        other = dpjax.predict(noise, state, batches(x, 8), key=jax.random.key(KEY + 1))
        later = dpjax.predict(noise, state, batches(x, 8))
    assert not compiled.count
    assert len(np.unique(jax.tree.leaves([first, unkeyed, other, later]))) == 8 * len(x)
    assert_close(dpjax.predict(noise, state, batches(x, 8), key=jax.random.PRNGKey(KEY)), first, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("statistic", "size"), [(jnp.sum, 16), (jnp.median, 8)])
def test_evaluate_draws_from_the_key_as_one_device_does(statistic, size):
    def fn(params, x, ctx):
        return {"value": statistic(x * jax.random.normal(ctx.key, x.shape))}

    x, key = normal(0, 13), jax.random.key(KEY)
    result = dpjax.evaluate(fn, state_of(1.0), batches(x, size), key=key)
    assert_close(result["value"], statistic(x * jax.random.normal(key, x.shape)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 0}, "key is 0. Pass one random key"),
        ({"key": np.zeros((3, 2), np.uint32)}, r"key is an array of uint32\[3, 2\]"),
        ({"key": np.zeros(5, np.uint32)}, r"key is an array of uint32\[5\]"),
        ({"local": "yes"}, "local"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dpjax.predict(noise, None, [np.ones(4)], **options)


def doubled(w, x):
    return 2 * x


@pytest.mark.everywhere
@pytest.mark.parametrize(("rows", "size"), [(13, 6), (13, 16), (1, 4)])
def test_local_rows_feed_a_step_in_the_order_of_one_device(rows, size):
    def loss_fn(w, x):
        return (w * x * jnp.arange(1, len(x) + 1)).mean()

    x = normal(0, rows)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), mesh=mesh_of(4))
    state = init(1.0)
    own = dpjax.predict(doubled, state, batches(x, size), local=True)
    assert_close(np.concatenate(dpjax.host.all_gather(own)), 2 * x, 0)
    expected, _ = train_plainly(loss_fn, optax.sgd(0.1), 1.0, [2 * x])
    assert_close(step(state, own)[0].params, expected)


@pytest.mark.everywhere
def test_local_rows_are_those_that_the_process_passed():
    loader = [mine(normal(seed, rows)) for seed, rows in enumerate([7, 1, 5])]
    own = dpjax.predict(doubled, state_of(1.0), loader, local=True)
    assert_close(own, 2 * np.concatenate(loader), 0)


@pytest.mark.parametrize("shard_params", [True, 2])
def test_shard_params_is_not_asked_for_when_it_was_passed(shard_params):
    def split(*shape):
        sharding = jax.NamedSharding(mesh_of(4), jax.P("data"))
        return jax.make_array_from_callback(shape, sharding, normal(0, *shape).__getitem__)

    params = {"w": split(256, 64), "bias": split(8)}
    with warnings.catch_warnings(action="error"):
        state = state_of(params, shard_params=shard_params)
    assert state.params["bias"].is_fully_replicated and not state.params["w"].is_fully_replicated
    with pytest.warns(UserWarning, match="pass shard_params=True"):
        state_of(params, shard_optimizer=True)
