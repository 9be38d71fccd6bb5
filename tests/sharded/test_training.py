"""Sharded parameters give the one-device result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import dpjax
from tests.loss.catalogue import EVERY, make_batch, make_params
from tests.oracle import assert_close, mesh_of, mine, normal, train, train_plainly

CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.5, 0.9))
WIDTH, WORDS = 24, 96


def layer(x, own):
    return x + jnp.tanh(x @ own["w"] + own["b"]) @ own["v"].T, None


def nth(layers, i):
    return jax.tree.map(lambda w: w[i], layers)


def unrolled(x, layers):
    for i in range(len(layers["w"])):
        x = layer(x, nth(layers, i))[0]
    return x


@jax.custom_vjp
def halved(w):
    return w


halved.defvjp(lambda w: (w, None), lambda _, grad: (grad / 2,))


def scan(x, layers, body=layer):
    return lax.scan(body, x, layers)[0]


def restacked(x, layers):
    each = [nth(layers, i) for i in (1, 0)]
    return scan(x, jax.tree.map(lambda *ws: jnp.stack(ws), *each))


def by_row(x, layers):
    """Devices choose different layers, branches and factors."""

    def one(x):
        own = jax.tree.map(lambda w: w * x.mean(), nth(layers, (x.sum() > 0).astype(int)))
        return lax.cond(x[0, 0] > 0, lambda: layer(x, own)[0], lambda: unrolled(x, layers))

    return lax.map(one, x)


def returned(x, layers):
    x, doubled = lax.scan(lambda x, own: (layer(x, own)[0], 2 * own["w"]), x, layers)
    return scan(x, layers | {"w": doubled})


def remade(x, own):
    """Weights that are split, normalised and used three times, none of which stays a shard."""
    w = jnp.concatenate(
        [part / jnp.linalg.norm(part, axis=0) for part in jnp.split(own["w"], 2, 1)], 1
    )
    return layer(x + x @ own["v"] @ own["v"].T / 9, own | {"w": w})


STACKS = {
    "scan": scan,
    "remat": lambda x, layers: scan(x, layers, jax.checkpoint(layer)),
    "remat outside": jax.checkpoint(jax.jit(scan)),
    "unrolled": unrolled,
    "indexed": lambda x, ws: lax.fori_loop(
        0, len(ws["w"]), lambda i, x: layer(x, nth(ws, i))[0], x
    ),
    "restacked": restacked,
    "shared": lambda x, ws: lax.scan(lambda x, _: layer(x, nth(ws, 0)), x, length=2)[0],
    "shared, unrolled": lambda x, ws: (lambda w: layer(layer(layer(x, w)[0], w)[0], w)[0])(
        nth(ws, 1)
    ),
    "custom rule": lambda x, ws: scan(x, ws, lambda x, w: layer(x, jax.tree.map(halved, w))),
    "masked": lambda x, ws: scan(x, ws | {"w": jnp.tanh(ws["w"]) * np.tri(*ws["w"].shape[1:])}),
    "reversed": lambda x, ws: scan(x, jax.tree.map(lambda w: w[::-1], ws)),
    "remade": lambda x, ws: scan(x, ws, remade),
    "by row": by_row,
    "returned": returned,
}


def decoder(stack=scan, dtype=jnp.float32):
    def losses(params, ids):
        params = jax.tree.map(lambda w: w.astype(dtype), params)
        x = stack(params["table"][ids], params["layers"])
        logits = (x @ (params["head"] if "head" in params else params["table"].T)).astype(float)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, ::-1]).mean(1)

    return losses


def weights(depth=2, width=WIDTH, inner=48, words=WORDS, tied=False):
    layers = {"w": normal(0, depth, width, inner) / 5, "v": normal(1, depth, width, inner) / 9}
    params = {"layers": layers | {"b": normal(2, depth, inner)}, "table": normal(3, words, width)}
    return params if tied else params | {"head": normal(4, width, words) / 5}


def tokens(seed, rows=13, words=WORDS):
    return np.random.default_rng(seed).integers(words, size=(rows, 2))


def whole(tree):
    """In a job of several processes, no process can read all shards."""
    mesh = jax.tree.leaves(tree)[0].sharding.mesh
    return jax.device_get(
        jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))(tree)
    )


def check(losses, params, devices=4, optimizer=CLIPPED, steps=2, tolerance=1e-5, **options):
    batches = [tokens(seed, words=len(params["table"])) for seed in range(steps)]
    expected = train_plainly(lambda p, x: losses(p, x).mean(), optimizer, params, batches)
    options = {"mesh": mesh_of(devices), "shard_params": True} | options
    state, found = train(losses, optimizer, params, batches, **options)
    assert_close((whole(state.params), found), expected, tolerance)
    return state


@pytest.mark.everywhere
@pytest.mark.parametrize(("devices", "group"), [(4, True), (4, 2), (3, True), (8, True), (8, 4)])
def test_five_clipped_steps_equal_one_devices(devices, group):
    if mesh_of(devices).size % group:
        pytest.skip("the job's devices make no such groups")
    state = check(decoder(), weights(), devices, steps=5, shard_params=group)
    shards = mesh_of(devices).size if group is True else min(group, mesh_of(devices).size)
    leaves = jax.tree.leaves((state.params, state.opt_state))
    held = sum(x.addressable_data(0).nbytes for x in leaves)
    assert held <= 1.05 / shards * sum(x.nbytes for x in leaves)


@pytest.mark.slow
@pytest.mark.interpreters
@pytest.mark.parametrize("stack", STACKS)
def test_layers_as_people_stack_them(stack):
    check(decoder(STACKS[stack]), weights(tied=True), shard_params=2)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [1, 2])
def test_layers_stacked_on_another_axis(axis):
    def move(layers, source, target):
        return jax.tree.map(lambda w: jnp.moveaxis(w, source % w.ndim, target % w.ndim), layers)

    params = weights()
    params["layers"] = move(params["layers"], 0, axis)
    check(decoder(lambda x, layers: scan(x, move(layers, axis, 0))), params)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.sampled_from([(2, True), (3, True), (4, True), (6, 2), (6, 3), (8, 2)]),
    st.sampled_from([2, 3, 4]),
    st.sampled_from([5, 6, 12]),
    st.sampled_from([7, 24]),
    st.sampled_from([61, 72]),
    st.sampled_from(["scan", "unrolled", "indexed"]),
)
def test_shapes_that_may_not_divide(layout, depth, width, inner, words, stack):
    params = weights(depth, width, inner, words)
    check(decoder(STACKS[stack]), params, layout[0], shard_params=layout[1])


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["scan", "unrolled"])
def test_only_the_axis_of_the_layers_divides(stack):
    check(decoder(STACKS[stack]), weights(8, 5, 7, 61), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"shard_params": (True, 2)[i % 2]}) for i, name in enumerate(list(EVERY)[::3])],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_losses_as_people_write_them(name, options):
    loss, params, batches = EVERY[name], make_params(), [make_batch(13)]
    options = {"mesh": mesh_of(4)} | options
    state, losses = train(loss, CLIPPED, params, batches, **options)
    expected = train_plainly(lambda p, x: loss(p, x).mean(), CLIPPED, params, batches)
    assert_close((state.params, losses), expected, 2e-5)


def penalised(params, ids):
    return decoder()(params, ids).mean() + 1e-3 * optax.tree.norm(params, squared=True)


def two_sums(params, ids):
    losses = decoder()(params, ids)
    return (losses**2).sum() / losses.sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [penalised, two_sums])
@pytest.mark.parametrize("group", [2, True])
def test_accumulation(loss_fn, group):
    check(loss_fn, weights(), shard_params=group, accumulate=2)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [[], ["table"]])
def test_a_device_without_tokens_adds_no_nan(sparse):
    def mean(params, ids):
        real = ids[:, 0] < 20
        return (decoder()(params, ids) * real).sum() / real.sum(), real.sum()

    params, ids = weights(), tokens(0, 8)
    ids[:2, 0], ids[2:, 0] = 1, 30
    options = {"mesh": mesh_of(4), "shard_params": True, "sparse": sparse}
    state, losses = train(lambda *x: dpjax.Output(*mean(*x)), CLIPPED, params, [ids], **options)
    expected = train_plainly(lambda *x: mean(*x)[0], CLIPPED, params, [ids])
    assert_close((state.params, losses), expected)


OPTIMIZERS = {
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=8),
    "adamw": optax.adamw(0.01, eps=1e-3, mask=lambda p: jax.tree.map(lambda w: w.ndim > 2, p)),
    "lamb": optax.lamb(0.01, eps=1e-3),
    "muon": optax.contrib.muon(0.01, eps=1e-3),
    "multi-steps": optax.MultiSteps(CLIPPED, 2),
    "apply-if-finite": optax.apply_if_finite(CLIPPED, 3),
    "sm3": optax.sm3(0.01),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    check(decoder(), weights(), optimizer=OPTIMIZERS[name], tolerance=1e-4, shard_params=2)


@pytest.mark.slow
def test_a_line_search():
    def loss(w, x):
        return ((x @ w - 1) ** 2).mean()

    optimizer, w, x = optax.lbfgs(), normal(0, 4, 8), normal(1, 13, 4)
    state, _ = train(loss, optimizer, w, [x], mesh=mesh_of(4), shard_params=True)
    value, grad = jax.value_and_grad(loss)(w, x)
    extra = {"value": value, "grad": grad, "value_fn": lambda w: loss(w, x)}
    assert_close(state.params, w + optimizer.update(grad, optimizer.init(w), w, **extra)[0])


def test_a_nan_in_one_shard_skips_the_step_everywhere():
    def loss_fn(w, x):
        return x @ jnp.sqrt(w)

    w = np.arange(8.0)  # The gradient of the first entry alone is infinite.
    options = {"mesh": mesh_of(4), "shard_params": 2, "skip_nonfinite": True}
    init, step = dpjax.make_train_step(loss_fn, CLIPPED, **options)
    state, metrics = step(init(w), np.ones((4, 8)))
    assert metrics["skipped"]
    assert_close(state.params, w, 0)


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("group", [True, 4, 2])
def test_bfloat16_gradients_are_added_in_float32(group, gpus, request):
    def linear(w, x):
        return (w.astype(jnp.bfloat16) @ x.T).astype(jnp.float32).sum(0)

    if gpus:
        request.getfixturevalue("as_on_gpus")
    # Between hosts GPUs round the sums, which these small integers survive.
    x = (np.round(3 * normal(0, 8, 16)) if gpus else normal(0, 8, 16)).astype(jnp.bfloat16)
    x[:, 0] = [256, 0 if gpus else 1] + [1] * 6  # In bfloat16, 256 + 1 is 256.
    options = {"mesh": mesh_of(8), "shard_params": group}
    state, _ = train(linear, optax.sgd(1.0), np.zeros((2, 16)), [x], **options)
    assert_close(state.params, np.tile(-x.astype(np.float32).mean(0), (2, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(("wire", "tolerance"), [("bf16", 2e-3), ("fp16", 3e-4)])
def test_compression(wire, tolerance):
    check(decoder(), weights(), shard_params=2, compression=wire, tolerance=tolerance)


@pytest.mark.slow
def test_float16_compute_where_devices_differ_in_weight():
    check(decoder(dtype=jnp.float16), weights(), tolerance=2e-2, steps=1)


def test_a_print_of_a_parameter_happens_once_on_each_device(capsys):
    def loss_fn(w, x):
        jax.debug.print("{}", w[:, 0])
        return x @ w

    train(loss_fn, CLIPPED, np.ones((2, 4)), [np.ones((2, 2))], mesh=mesh_of(2), shard_params=True)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("[1. 1.]") == 2


@pytest.mark.slow
@pytest.mark.parametrize("stack", [name for name in STACKS if name not in ("by row",)])
def test_no_more_than_one_layer_is_ever_gathered(stack):
    def loss_fn(params, ids):
        return decoder(STACKS[stack])(params, ids).mean() + (params["layers"]["w"] ** 2).sum()

    init, step = dpjax.make_train_step(loss_fn, CLIPPED, mesh=mesh_of(4), shard_params=True)
    params = weights(4, words=48)
    found = step.explain(init(params), mine(tokens(0, words=48)))._collectives
    assert max(x.nbytes for x in found) == params["layers"]["w"][0].nbytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard_params": 3}, "Pass True, or one of 2, 4"),
        ({"shard_params": 0}, "shard_params=0 is not valid"),
        ({"shard_params": "full"}, "shard_params='full' is not valid"),
        ({"shard_params": True, "compression": dpjax.PowerSGD(2)}, "PowerSGD does not work"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        dpjax.make_train_step(decoder(), CLIPPED, mesh=mesh_of(4), **options)


def test_a_large_parameter_that_cannot_be_cut_is_named():
    init, _ = dpjax.make_train_step(decoder(), CLIPPED, mesh=mesh_of(3), shard_params=True)
    with pytest.warns(UserWarning, match=r"params\['w'\]: \[1024, 1024\]"):
        state = init({"w": np.ones((1024, 1024), np.float32)})
    assert jax.tree.leaves(state.opt_state)[0].addressable_data(0).size == -(-(1 << 20) // 3)


PENALTIES = {
    "vdot": lambda w: jnp.vdot(w, w),
    "ravel": lambda w: (w.ravel() ** 2).sum(),
    "by layer": lambda w: jnp.sqrt((w**2).sum((1, 2))).sum(),
    "across layers": lambda w: (w.sum(0) ** 2).sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PENALTIES)
def test_penalties(penalty):
    def loss_fn(params, ids):
        return decoder()(params, ids).mean() + 0.01 * PENALTIES[penalty](params["layers"]["w"])

    check(loss_fn, weights(), shard_params=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["remade", "reversed", *PENALTIES])
def test_a_deep_stack_is_never_held_whole(name):
    def loss_fn(layers, x):
        penalty = PENALTIES.get(name, lambda _: 0)(layers["w"])
        return (STACKS.get(name, scan)(x, layers) ** 2).mean() + penalty

    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), mesh=mesh_of(8), shard_params=True)
    shapes = {"w": (64, 128, 256), "v": (64, 128, 256), "b": (64, 256)}
    state = jax.eval_shape(lambda: init(lambda: {k: jnp.zeros(x) for k, x in shapes.items()}))
    memory = step.lower(state, np.zeros((8, 128))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 64 * 128 * 256


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_a_float16_gradient_that_fits_one_device_fits_its_shards(stored):
    def loss_fn(w, x):
        return 2.0**15 * (x.astype("float16") @ (w.astype("float16") * 1)).astype(float).sum(1)

    w, x = np.full((16, 16), 0.1, stored), 1 + normal(0, 16, 16) / 10
    state, _ = train(loss_fn, optax.sgd(2.0**-14), w, [x], mesh=mesh_of(4), shard_params=True)
    assert_close(whole(state.params), w - 2 * x.mean(0)[:, None], 1e-2)


def test_hybrid_sharding_with_a_callback():
    """Like cuDNN's attention, a callback makes JAX look for a single mesh."""

    def loss_fn(w, x):
        doubled = jax.vmap(
            lambda x: jax.pure_callback(
                lambda x: 2 * np.asarray(x), x, x, vmap_method="expand_dims"
            )
        )
        return (doubled(x) @ w) ** 2

    w, x = normal(0, 8, 8), normal(1, 8, 8)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), mesh=mesh_of(4), shard_params=2)
    state = init(w)
    assert "plain jit" not in str(step.explain(state, x))
    state, _ = step(state, x)
    assert_close(state.params, w - jax.grad(lambda w: loss_fn(w, x).mean())(w))
    assert_close(dpjax.predict(loss_fn, state, [x]), loss_fn(np.asarray(state.params), x), 1e-3)
