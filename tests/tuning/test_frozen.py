"""Frozen parameters, and the norms that people log."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._inspect.hlo import collectives_of, parse
from tests.flax_nnx import need_nnx
from tests.oracle import Compilations, assert_close, mesh_of, mine, normal, train, train_plainly
from tests.sharded.test_training import whole

DECAYING = optax.chain(
    optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1), optax.sgd(0.3, 0.9)
)
LAYOUTS = {
    "replicated": {},
    "optimizer": {"shard_optimizer": True, "accumulate": 2, "skip_nonfinite": True},
    "sharded": {"shard_params": True},
    "hybrid": {"shard_params": 2, "accumulate": 2},
}


def lora(dtype=jnp.bfloat16, width=16):
    base = (2 * normal(0, 3, width, width)).astype(dtype)
    adapters = {"lora_a": normal(1, 3, width, 4) / 4, "lora_b": normal(2, 3, 4, width) / 4}
    return {"layers": {"base": base, **adapters}, "table": normal(3, 120, width)}


def lora_loss(params, ids):
    def layer(x, own):
        return jnp.tanh(x @ own["base"].astype(float) / 8 + x @ own["lora_a"] @ own["lora_b"]), None

    penalty = 0.01 * (params["layers"]["lora_a"] ** 2).sum() + params["table"].mean()
    return jax.lax.scan(layer, params["table"][ids], params["layers"])[0].mean() + penalty


def ids_of(seed):
    return np.random.default_rng(seed).integers(120, size=13)


def adapters_plainly(params, optimizer, batches):
    def merged(own):
        return params | {"layers": params["layers"] | own}

    own = {name: params["layers"][name] for name in ("lora_a", "lora_b")}
    fixed = jax.tree.map(jnp.asarray, params)
    own, losses = train_plainly(
        lambda own, x: lora_loss(fixed | {"layers": fixed["layers"] | own}, x),
        optimizer,
        own,
        batches,
    )
    return merged(own), losses


def collectives(step, state, batch):
    return collectives_of(parse(step.lower(state, batch).compile().as_text()))


def as_floats(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32), tree)


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("replicated", jnp.int4),
        ("optimizer", jnp.int8),
        ("sharded", jnp.int4),
        ("hybrid", jnp.bfloat16),
    ],
)
def test_only_the_adapters_train(layout, dtype):
    params, batches = lora(dtype), [ids_of(0), ids_of(1)]
    options = {"mesh": mesh_of(4), "trainable": ["*/lora_*"], **LAYOUTS[layout]}
    state, losses = train(lora_loss, DECAYING, params, batches, **options)
    expected = adapters_plainly(params, DECAYING, batches)
    assert_close(as_floats((whole(state.params), losses)), as_floats(expected))
    base, shards = state.params["layers"]["base"], {"sharded": 4, "hybrid": 2}.get(layout, 1)
    assert base.dtype == dtype and base.addressable_data(0).size == base.size // shards
    assert sum(x.size for x in jax.tree.leaves(state.opt_state)) == 2 * 3 * 16 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "trainable",
    [
        {"layers": {"base": False, "lora_a": True, "lora_b": np.True_}, "table": False},
        ("layers/lora_a", "/layers/lora_b/"),
        "*lora*",
    ],
    ids=["booleans", "paths", "one string"],
)
def test_value_and_grad_gives_none_for_what_is_frozen(trainable):
    params = lora()
    _, grads = dpjax.value_and_grad(lora_loss, trainable=trainable)(params, ids_of(0))
    expected = jax.grad(lora_loss)(jax.tree.map(jnp.asarray, params), ids_of(0))
    assert_close(grads, {"layers": expected["layers"] | {"base": None}, "table": None})


@pytest.mark.parametrize(
    ("trainable", "words"),
    [
        (["lora_a"], r"(?s)nearest paths are:\n  layers/lora_a"),
        (["layers/lora"], "layers/lora_b"),
        (["table", "layer"], "names 'layer'"),
        ([], "chooses none"),
        (False, "chooses none"),
        ({"layers": True}, "structure of params"),
        (lambda path: True, "holds a function"),
        (["layers"], r"(?s)base'\]: int8.*trainable="),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused(trainable, words):
    init, _ = dpjax.make_train_step(lora_loss, optax.sgd(0.1), trainable=trainable)
    with pytest.raises((ValueError, TypeError), match=words):
        init(lora(jnp.int8))


def test_frozen_leaves_are_neither_sent_nor_copied():
    def loss_fn(p, x):
        return (jnp.tanh(x @ p["a"]) @ p["base"]) ** 2

    options = {"trainable": ["a"], "skip_nonfinite": True, "norms": True, "mesh": mesh_of(2)}
    init, step = dpjax.make_train_step(loss_fn, optax.adam(0.1), **options)
    state, x = init({"a": normal(0, 8, 512), "base": normal(1, 512, 512)}), normal(2, 4, 8)
    assert sum(c.nbytes for c in collectives(step, state, x)) < 1.01 * 8 * 512 * 4
    assert step.lower(state, x).compile().memory_analysis().temp_size_in_bytes < 512 * 512
    assert " frozen " in str(step.explain(state, x))
    # The first step must copy a buffer that the CPU has borrowed from an aligned NumPy array.
    state, _ = jax.block_until_ready(step(state, x))
    before = state.params["base"].addressable_data(0).unsafe_buffer_pointer()
    assert step(state, x)[0].params["base"].addressable_data(0).unsafe_buffer_pointer() == before


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicated", "sharded"])
def test_a_line_search_and_a_checkpoint(layout, tmp_path):
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3))
    options = {"mesh": mesh_of(4), "trainable": ["*/lora_*"], **LAYOUTS[layout]}
    dpjax.testing.assert_matches_single_device(
        lora_loss, search, lora(jnp.int4), ids_of(0), **options
    )
    init, _ = dpjax.make_train_step(lora_loss, search, **options)
    dpjax.Checkpoints(tmp_path).save(init(lora(jnp.int4)))
    restored = dpjax.Checkpoints(tmp_path).restore(
        init(jax.tree.map(np.zeros_like, lora(jnp.int4)))
    )
    assert_close(as_floats(whole(restored.params)), as_floats(lora(jnp.int4)), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"sparse": ["table"]}, {"compression": dpjax.PowerSGD(16)}], ids=str
)
def test_a_trained_table_beside_frozen_layers(options):
    params, batches = lora(jnp.int8), [ids_of(0)]

    def loss_fn(params, ids):
        return jnp.tanh(params["table"][ids] @ params["layers"]["base"][0].astype(float)).mean()

    state, _ = train(loss_fn, optax.sgd(0.5), params, batches, trainable=["table"], **options)
    of_table = lambda table, ids: loss_fn(params | {"table": table}, ids)  # noqa: E731
    expected, _ = train_plainly(of_table, optax.sgd(0.5), params["table"], batches)
    assert_close(as_floats(state.params), as_floats(params | {"table": expected}))


@pytest.mark.slow
def test_nnx_trains_only_what_wrt_names():
    nnx = need_nnx()
    model, x = nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0)), normal(0, 13, 8)
    model.lora.lora_b[...] = jnp.asarray(normal(1, 2, 8))

    def loss(model, x):
        return (model(x) ** 2).mean()

    plain = nnx.clone(model)
    grads = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(plain, x)
    nnx.Optimizer(plain, DECAYING, wrt=nnx.LoRAParam).update(plain, grads)
    loss_fn, params, _ = dpjax.nnx.split(model, loss, wrt=nnx.LoRAParam)
    for fn in functools.partial(loss_fn), functools.wraps(loss_fn)(lambda *args: loss_fn(*args)):
        dpjax.nnx.update(model, train(fn, DECAYING, params, [x], shard_params=True)[0])
        assert_close(nnx.state(model), nnx.state(plain))
    with pytest.raises(ValueError, match="functools.wraps"):
        train(lambda params, x, ctx: loss_fn(params, x, ctx), DECAYING, params, [x])
    with pytest.raises(ValueError, match="matches no parameter"):
        dpjax.nnx.split(model, loss, wrt=nnx.PathContains("head"))
    with pytest.raises(ValueError, match="(?s)kernal.*nearest paths are:\n  kernel"):
        dpjax.nnx.split(model, loss, wrt=(nnx.LoRAParam, nnx.PathContains("kernal")))
    with pytest.raises(ValueError, match="'kernel', which .* has frozen"):
        train(loss_fn, DECAYING, params, [x], trainable=["kernel", "lora"])
    model.gain = type("Gain", (nnx.Variable,), {})(1.0)
    assert "gain" in dpjax.nnx.split(model, loss, wrt=nnx.Any(type(model.gain), nnx.LoRAParam))[1]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["optimizer", "replicated", "hybrid"])
def test_a_gradient_that_the_optimizer_drops_does_not_travel(layout):
    params, batches = lora(np.float32, 64), [ids_of(0), ids_of(1)]
    labels = {"layers": {"base": False, "lora_a": True, "lora_b": True}, "table": False}
    optimizer = optax.partition({True: DECAYING, False: optax.set_to_zero()}, labels)
    options = {"mesh": mesh_of(4), **LAYOUTS[layout]}
    state, losses = train(lora_loss, optimizer, params, batches, **options)
    assert_close((whole(state.params), losses), adapters_plainly(params, DECAYING, batches))

    def sent(optimizer, **more):
        init, step = dpjax.make_train_step(lora_loss, optimizer, **options, **more)
        return sum(x.nbytes for x in collectives(step, init(params), batches[0]))

    assert sent(optimizer) <= 1.1 * sent(DECAYING, trainable="*lora*") < sent(DECAYING)


def test_a_teacher_may_start_as_the_students_own_parameters():
    init, step = dpjax.make_train_step(lambda w, x, ctx: ctx.extra * w * x, optax.sgd(1.0))
    state = init(2.0)
    teacher = state.params
    for _ in range(2):
        state, _ = step(state, np.ones(8), teacher)
    assert (teacher, state.params) == (2, -2)


def test_parameters_that_were_sharded_are_not_replicated_in_silence():
    params = jax.device_put(np.ones(8), jax.NamedSharding(mesh_of(4), jax.P("data")))
    with pytest.warns(UserWarning, match="pass shard_params=True"):
        dpjax.make_train_step(None, DECAYING, mesh=mesh_of(4))[0](params)


def test_no_value_of_extra_recompiles():
    init, step = dpjax.make_train_step(lambda w, x, ctx: ctx.extra * w * x, optax.sgd(1.0))
    values = [1.0, np.float64(2), np.float32(3), jnp.asarray(4.0), jnp.float32(5)]
    state, batch = init(0.0), dpjax.shard(np.ones(8))
    values[3].astype(values[3].dtype), jax.device_put(values[3], state.step.sharding).astype("f")
    state, _ = step(state, batch, values[0])
    with Compilations() as compilations:
        for value in values[1:]:
            state, _ = step(state, batch, value)
    assert (compilations.count, state.params) == (0, -15)


def table_loss(params, ids):
    return (jnp.tanh(params["table"][ids] @ params["w"] + params["odd"].sum()) ** 2).mean()


def table_params(rows=1200):
    return {"table": normal(0, rows, 4), "w": normal(1, 4, 12), "odd": normal(2, 7, 3) / 9}


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("layout", "rows"),
    [("hybrid", 1200), ("replicated", 1200), ("sharded", 120), *((x, None) for x in LAYOUTS)],
)
def test_norms_are_those_of_one_device(layout, rows):
    """With `rows`, the table is sparse. Adagrad leaves idle rows alone."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.3))
    params, ids = table_params(rows or 120), ids_of(0).repeat(5)
    options = {"mesh": mesh_of(4), "sparse": ["table"] if rows else [], **LAYOUTS[layout]}
    init, step = dpjax.make_train_step(table_loss, optimizer, norms=True, **options)
    state, metrics = step(init(params), mine(ids))
    grads = jax.grad(table_loss)(params, ids)
    updates, _ = optimizer.update(grads, optimizer.init(params))
    new = optax.apply_updates(params, updates)
    for name, tree in {"grad": grads, "update": updates, "param": new}.items():
        np.testing.assert_allclose(metrics[f"{name}_norm"], optax.tree.norm(tree), rtol=1e-5)
    assert_close(whole(state.params), new)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms_add_at_most_one_small_collective(layout):
    def sizes(norms):
        options = {"mesh": mesh_of(4), "norms": norms, "sparse": ["table"], **LAYOUTS[layout]}
        init, step = dpjax.make_train_step(table_loss, DECAYING, **options)
        return [c.nbytes for c in collectives(step, init(table_params()), ids_of(0))]

    without, ours = sizes(False), sizes(True)
    assert len(ours) - len(without) <= (layout != "replicated") and sum(ours) - sum(without) <= 12


def test_norms_of_a_tiny_a_skipped_and_an_empty_step():
    options = {"norms": True, "skip_nonfinite": True, "trainable": ["w"]}
    init, step = dpjax.make_train_step(lambda p, x: p["w"] * x, optax.sgd(1e-9), **options)
    state, found = init({"w": 3.0, "frozen": 4.0}), []
    for x in np.full(8, 2.0), np.full(8, np.inf), np.zeros(0):
        state, metrics = step(state, x)
        found.append([metrics[f"{name}_norm"] for name in ("grad", "update", "param")])
    np.testing.assert_allclose(found, [[2, 2e-9, 3], [np.inf, 0, 3], [0, 0, 3]], rtol=1e-6)
    clash = lambda w, x: dpjax.Output(w * x, metrics={"grad_norm": x})  # noqa: E731
    with pytest.raises(ValueError, match="'grad_norm', which dpjax fills in"):
        train(clash, optax.sgd(1.0), 0.0, [np.ones(8)], norms=True)


@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True}], ids=str)
def test_a_state_for_another_trainable_is_refused_with_the_way_to_unfreeze(options):
    def build(trainable):
        def loss_fn(p, x):
            return x @ (p["a"] * p["b"])

        return dpjax.make_train_step(loss_fn, optax.adam(0.1), trainable=trainable, **options)

    params, x = {"a": np.ones(8), "b": np.ones(8)}, np.ones((8, 8))
    (first_init, first_step), (init, step) = build(["a"]), build(None)
    state, _ = first_step(first_init(params), x)
    for wrong, given in ((step, state), (first_step, init(params)), (build(["b"])[1], state)):
        with pytest.raises(ValueError, match=r"(?s)another trainable.*\['b'\].*unfreeze"):
            wrong(given, x)
    new = init(state.params, model_state=state.model_state)
    state, _ = step(dataclasses.replace(new, step=state.step, key=state.key), x)
    assert_close((state.params, state.step), ({"a": np.full(8, 0.8), "b": np.full(8, 0.9)}, 2))
