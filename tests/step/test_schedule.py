"""The program that GPUs get, with its barriers, pipelined scans and bfloat16 sums, run on CPUs."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import dpjax
from dpjax._core.topology import link_of
from tests.loss.catalogue import EVERY, make_batch, make_params
from tests.oracle import assert_close, by_hand, mesh_of, mine, normal, on_each, train, train_plainly

pytestmark = pytest.mark.usefixtures("as_on_gpus")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(0.5, 0.9))


def layer(x, own):
    scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x @ own["w"], x))
    return x + jnp.tanh(scores @ x @ own["v"] + own["b"]), x.mean((1, 2))


def unrolled(x, layers):
    for i in range(len(layers["w"])):
        x = layer(x, jax.tree.map(lambda w, i=i: w[i], layers))[0]
    return x, jnp.zeros((1, len(x)))


def twice(x, layers):
    return lax.scan(layer, lax.scan(layer, x, layers)[0], layers)


STACKS = {
    "scan": lambda x, layers: lax.scan(layer, x, layers),
    "reversed": lambda x, layers: lax.scan(layer, x, layers, reverse=True, unroll=2),
    "remat": lambda x, layers: lax.scan(jax.checkpoint(layer), x, layers),
    "jit": jax.jit(lambda x, layers: lax.scan(layer, x, layers)),
    "twice": twice,
    "unrolled": unrolled,
}


def decoder(stack, dtype=jnp.float32):
    def losses(params, ids):
        params = jax.tree.map(lambda w: w.astype(dtype), params)
        x, sizes = STACKS[stack](params["table"][ids], params["layers"])
        logits = (x @ (params["head"] if "head" in params else params["table"].T)).astype(float)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, ::-1]).mean(1) + (
            jnp.arange(len(sizes)) @ sizes
        )

    return losses


def weights(depth=3, tied=False):
    layers = {"w": normal(0, depth, 8, 8) / 3, "v": normal(1, depth, 8, 8) / 3}
    params = {"layers": layers | {"b": normal(2, depth, 8)}, "table": normal(3, 257, 8) / 2}
    return params if tied else params | {"head": normal(4, 8, 257) / 3}


def tokens(seed, rows=13):
    return np.random.default_rng(seed).integers(257, size=(rows, 3))


def check(losses, params, devices=4, optimizer=OPTIMIZER, **options):
    batches, options = [tokens(0), tokens(1)], {"bucket_bytes": 256} | options
    expected = train_plainly(lambda p, x: losses(p, x).mean(), optimizer, params, batches)
    state, found = train(losses, optimizer, params, batches, mesh=mesh_of(devices), **options)
    assert_close((state.params, found), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.interpreters
@pytest.mark.parametrize("stack", STACKS)
def test_layers_give_the_one_device_result(stack):
    check(decoder(stack), weights())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2},
        {"shard_optimizer": True},
        {"shard_optimizer": True, "accumulate": 3, "skip_nonfinite": True},
        {"shard_params": True},
        {"shard_params": True, "accumulate": 2},
        {"shard_params": 2, "accumulate": 3, "skip_nonfinite": True},
        {"sparse": ["table"], "optimizer": optax.sgd(0.5)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_give_the_one_device_result(options):
    check(decoder("scan"), weights(), **options)


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 4), st.booleans(), st.integers(2, 8), st.sampled_from(["auto", 64, 2048]))
def test_any_depth_and_bucket_size(depth, tied, devices, size):
    check(decoder("scan"), weights(depth, tied), devices, bucket_bytes=size)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(EVERY)[::8])
def test_losses_as_people_write_them(name):
    loss, params, batches = EVERY[name], make_params(), [make_batch(13)]
    options = {"mesh": mesh_of(4)}
    state, losses = train(loss, OPTIMIZER, params, batches, **options)
    expected = train_plainly(lambda p, x: loss(p, x).mean(), OPTIMIZER, params, batches)
    assert_close((state.params, losses), expected, 1e-4)


def test_prints_and_writes_happen_once_and_in_order(capsys):
    def losses(params, x):
        total = jax.new_ref(jnp.zeros(()))
        for number, w in enumerate(params):
            total[...] = 2 * total[...] + number
            jax.debug.print("layer {}", total[...])
            x = jnp.tanh(x @ w) + total[...]
        return x**2

    params, x = [normal(i, 8, 8) for i in range(3)], normal(3, 4, 8)
    expected = jax.grad(lambda p: losses(p, x).mean())(params)
    jax.effects_barrier(), capsys.readouterr()
    assert_close(
        dpjax.value_and_grad(losses, mesh=mesh_of(2), global_batch=False)(params, x)[1],
        expected,
        1e-4,
    )
    jax.effects_barrier()
    printed = sorted(capsys.readouterr().out.splitlines())
    assert printed == [f"layer {total}.0" for total in (0, 0, 1, 1, 4, 4)]


def buckets_of(explanation):
    return str(explanation).split("\nbucket")[1]


def linear(w, x):
    return (w.astype(jnp.bfloat16) * x).astype(jnp.float32).sum(1)


@pytest.mark.everywhere
@pytest.mark.parametrize(("devices", "sharded"), [(8, False), (8, True), (3, False), (2, True)])
def test_bfloat16_gradients_are_sent_narrow_and_added_in_float32(devices, sharded):
    mesh = mesh_of(devices)
    x = normal(0, mesh.size, 301).astype(jnp.bfloat16)
    x[:, 0] = [256] + [1] * (mesh.size - 1)  # In bfloat16, 256 + 1 is 256.
    init, step = dpjax.make_train_step(linear, optax.sgd(1.0), mesh=mesh, shard_optimizer=sharded)
    state, batch = init(np.zeros(301)), by_hand(x, [True] * len(x), mesh)
    assert "bfloat16" in buckets_of(step.explain(state, batch))
    hosts = x.astype(np.float32).reshape(-1, math.gcd(mesh.size, 2), 301).sum(1)
    total = (hosts.astype(jnp.bfloat16) if len(hosts) > 1 else hosts).astype(np.float32).sum(0)
    total = total if sharded else total.astype(jnp.bfloat16).astype(np.float32)
    assert_close(step(state, batch)[0].params, -total / mesh.size)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: (w * x).sum(1),
        lambda w, x: linear(w, x) + (w * x).sum(1),
        lambda w, x: linear(w * 0.3, x),
        lambda w, x: linear(w, x) + linear(w, x**2),
        lambda w, x: lax.map(lambda x: linear(w, x), jnp.stack([x, x**2])).sum(0),
        lambda w, x: (w.astype(jnp.float16) * x.astype(jnp.float16)).astype(jnp.float32).sum(1),
    ],
)
def test_a_gradient_with_more_bits_stays_in_float32(loss_fn):
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), mesh=mesh_of(4))
    x = normal(0, 4, 301).astype(jnp.bfloat16)
    assert "bfloat16" not in buckets_of(step.explain(init(np.zeros(301)), x))


def test_a_float32_sum_of_bfloat16_gradients_keeps_its_last_bits():
    def tied(w, x):
        return linear(w, x[:, 0]) + linear(w, x[:, 1])

    # One device has 256 + 1, which bfloat16 would round to 256, and the other has -256.
    x = np.broadcast_to(np.array([[256, 1], [-256, 0]], jnp.bfloat16)[..., None], (2, 2, 301))
    grads = dpjax.value_and_grad(tied, mesh=mesh_of(2))(np.zeros(301), x)[1]
    assert_close(grads, np.full(301, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "tied"), [("scan", False), ("unrolled", True)])
def test_mixed_precision_is_as_close_to_float32_as_under_plain_jit(stack, tied):
    params, ids, mesh = weights(tied=tied), tokens(0, 64), mesh_of(8)
    exact = jax.grad(lambda p: decoder(stack)(p, ids).mean())(params)
    losses = decoder(stack, jnp.bfloat16)

    def error(grads):
        return optax.tree.norm(optax.tree.sub(jax.device_get(grads), exact)) / optax.tree.norm(
            exact
        )

    plain = jax.jit(jax.grad(lambda p, ids: losses(p, ids).mean()))
    theirs = plain(params, jax.device_put(ids, jax.NamedSharding(mesh, jax.P("data"))))
    ours = dpjax.value_and_grad(losses, mesh=mesh, bucket_bytes=256)(params, ids)[1]
    slack = 1.1 if jax.__version__.startswith("0.10.") else 1  # There, one case is 5% further.
    assert 0 < error(ours) <= slack * error(theirs)


@pytest.mark.everywhere
@pytest.mark.parametrize(("method", "share"), [("auto", 1), ("auto", 3), ("sum", 1)])
def test_a_ragged_gather_and_its_gradient_have_no_loop(method, share):
    mesh, rows = mesh_of(4), 3000
    x, counts = normal(0, mesh.size, rows, 16), np.arange(mesh.size) * 300
    options = {"capacity": mesh.size * rows // share, "method": method}

    def gather(x, count):
        def values(x):
            return dpjax.all_gather_ragged(x, count, "data", **options).values

        def both(x):
            return values(x), jax.grad(lambda x: (values(x) ** 2).sum() / 2 / mesh.size)(x)

        assert "while" not in str(jax.make_jaxpr(both)(x))
        return both(x)

    real = np.arange(rows) < counts[:, None]
    for device, (values, grad) in zip(
        mesh.local_devices, on_each(gather, mesh, x, counts), strict=True
    ):
        me = list(mesh.devices).index(device)
        assert_close(values, np.pad(x[real], [(0, len(values) - counts.sum()), (0, 0)]), 0)
        assert_close(grad, x[me] * real[me, :, None])


@pytest.mark.parametrize("value", ["0", " Off"])
def test_one_switch_turns_the_schedule_off(value, monkeypatch):
    def barriers():
        init, step = dpjax.make_train_step(decoder("scan"), OPTIMIZER, mesh=mesh_of(4))
        text = step.lower(init(weights()), mine(tokens(0))).as_text()
        # Unpacking a bucket has one too, on integer offsets.
        return len(re.findall("optimization_barrier.*f32", text))

    assert barriers() > 2
    monkeypatch.setenv("DPJAX_SCHEDULING", value)
    assert barriers() == 0
    monkeypatch.setenv("DPJAX_SCHEDULING", "maybe")
    with pytest.raises(ValueError, match="DPJAX_SCHEDULING=maybe is not valid"):
        barriers()


@pytest.mark.everywhere
@pytest.mark.parametrize(("size", "bad"), [(301, 0), (512, 0), (301, np.inf)])
def test_the_last_buckets_norm_is_taken_from_its_shards(size, bad):
    mesh = mesh_of(8)
    # A sum that the padding would add to. Small integers have exact sums in bfloat16.
    shifted = optax.stateless(lambda g, _: g / ((g + 1) ** 2).sum() * size)
    optimizer = optax.chain(shifted, optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    x = np.round(3 * normal(0, mesh.size, size)).astype(jnp.bfloat16)
    x[0, -1] += bad
    init, step = dpjax.make_train_step(linear, optimizer, mesh=mesh, skip_nonfinite=True)
    state, batch = init(np.zeros(size)), by_hand(x, [True] * len(x), mesh)
    assert "dpjax_bucket_norm" in step.lower(state, batch).as_text(debug_info=True)
    expected = optimizer.update(x.astype(np.float32).mean(0), optimizer.init(state.params))[0]
    assert_close(step(state, batch)[0].params, np.zeros(size) if bad else expected)


@pytest.mark.parametrize(
    ("devices", "per_host", "group"), [(8, 4, 2), (8, 1, 8), (6, 3, 2), (8, 2, 4)]
)
def test_bfloat16_sums_on_any_hosts(devices, per_host, group, monkeypatch):
    link = dataclasses.replace(link_of("gpu", devices, per_host), latency=2e-10)
    monkeypatch.setattr("dpjax._runtime.mesh.link_of", lambda *_: link)
    monkeypatch.setattr("dpjax._reducers.bfloat16._MOST_HOSTS", 2)
    x = np.round(3 * normal(0, devices, 304)).astype(jnp.bfloat16)
    for options in ({}, {"shard_params": group}):
        state, _ = train(
            linear, optax.sgd(1.0), np.zeros(304), [x], mesh=mesh_of(devices), **options
        )
        assert_close(state.params, -x.astype(np.float32).mean(0))


@pytest.mark.parametrize("per_host", [1, 2, 4, 8])
def test_bfloat16_sums_err_no_more_than_a_ring(per_host, monkeypatch):
    link = dataclasses.replace(link_of("gpu", 8, per_host), latency=2e-10)
    monkeypatch.setattr("dpjax._runtime.mesh.link_of", lambda *_: link)
    x = normal(0, 8, 4096).astype(jnp.bfloat16)
    ours = 8 * dpjax.value_and_grad(linear, mesh=mesh_of(8))(np.zeros(4096), x)[1]
    ring, exact = functools.reduce(np.add, x), x.astype(np.float32).sum(0)
    assert np.linalg.norm(ours - exact) < 0.85 * np.linalg.norm(ring - exact)


def test_one_entry_of_the_last_bucket_is_not_taken_for_a_shard():
    optimizer = optax.stateless(lambda g, _: g * (g * g[:1].reshape(())).sum())
    x = np.round(3 * normal(0, 4, 301)).astype(jnp.bfloat16)
    state, _ = train(linear, optimizer, np.zeros(301), [x], mesh=mesh_of(4))
    assert_close(state.params, optimizer.update(x.astype(np.float32).mean(0), ())[0], 1e-3)
