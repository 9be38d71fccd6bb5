"""Making, reading and storing a sharded state, without any device holding the whole model."""

import dataclasses
import tracemalloc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._checkpoints.checksums import sums
from dpjax._execute.groups import follow_hosts
from dpjax._inspect.hlo import collectives_of, parse
from tests.flax_nnx import need_nnx
from tests.oracle import assert_close, mesh_of, mine, normal, train_plainly
from tests.sharded.test_training import CLIPPED, decoder, tokens, weights, whole


def built(devices=4, group=True, loss_fn=None, optimizer=CLIPPED, **options):
    options |= {"mesh": mesh_of(devices), "shard_params": group}
    return dpjax.make_train_step(loss_fn or decoder(), optimizer, **options)


def share(x):
    return x.addressable_data(0).size / x.size


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is compiled."""
    from jax._src import compiler

    texts, compile_ = [], compiler.compile_or_get_cached

    def recording(*args, **options):
        executable = compile_(*args, **options)
        texts.append(executable.hlo_modules()[0].to_string())
        return executable

    monkeypatch.setattr(compiler, "compile_or_get_cached", recording)
    return texts


def largest_array(programs):
    assert programs
    ops = (op for text in programs for ops in parse(text).values() for op in ops)
    return max(np.prod(x.shape) for op in ops for x in op.results)


def make_stack():
    keys = jax.random.split(jax.random.key(1), 4)
    return {"w": jax.vmap(lambda key: jax.random.normal(key, (32, 32)) / 6)(keys), "scale": 1.0}


def stack_loss(params, x):
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["w"])[0]
    return params["scale"] * (x**2).mean()


@pytest.mark.everywhere
@pytest.mark.parametrize("group", [True, 2, False])
def test_a_function_gives_the_values_that_one_device_would(group):
    if mesh_of(4).size % (group or 1):
        pytest.skip("the job's devices make no such groups")
    init, _ = built(group=group, loss_fn=stack_loss)
    state = init(make_stack, model_state=lambda: jnp.arange(3))
    assert_close((whole(state.params), state.model_state), (make_stack(), np.arange(3)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("group", [True, 2])
def test_no_program_holds_a_whole_stack(group, programs, tmp_path):
    init, step = built(group=group, loss_fn=stack_loss, optimizer=optax.adam(0.1))
    x = normal(0, 4, 32)
    state = step(init(make_stack), x)[0]
    checkpoints = dpjax.Checkpoints(tmp_path)
    checkpoints.save(state)
    state = init(checkpoints.restore(state).params)
    dpjax.evaluate(stack_loss, state, [x])
    dpjax.predict(lambda params, x: x @ params["w"][1], state.params, [x])
    assert largest_array(programs) == state.params["w"].size * share(state.params["w"])


def test_a_function_that_draws_from_numpy_runs_once():
    rng = np.random.default_rng(0)
    state = built()[0](lambda: rng.normal(size=(8, 4)))
    assert_close(state.params, np.random.default_rng(0).normal(size=(8, 4)))


@pytest.mark.several
def test_a_function_with_a_seed_for_each_process_is_refused():
    with pytest.raises(ValueError, match="with its seed"):
        built()[0](lambda: jax.random.normal(jax.random.key(dpjax.init().rank), (24, 4)))


@pytest.mark.everywhere
def test_arrays_are_those_of_process_0():
    state = built()[0](normal(dpjax.init().rank, 24, 4))
    assert_close(whole(state.params), normal(0, 24, 4), 0)


def test_shapes_are_refused_with_what_to_pass():
    with pytest.raises(TypeError, match=r"params\['scale'\] is a shape.*function"):
        built()[0](jax.eval_shape(make_stack))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mapped_file_is_read_a_shard_at_a_time(dtype, tmp_path):
    values = normal(0, 1024, 2048).astype(dtype)
    np.save(tmp_path / "w.npy", values)
    init, _ = built(8)
    init(values.T)  # So that compiling is not counted.
    tracemalloc.start()
    state = init(np.load(tmp_path / "w.npy", mmap_mode="r").T)
    held, peak = tracemalloc.get_traced_memory()  # The CPU's devices may keep NumPy's buffers.
    tracemalloc.stop()
    assert peak - held < values.nbytes / 3
    assert_close(state.params, values.T, 0)


@pytest.mark.several
def test_files_that_differ_are_refused(tmp_path):
    path = tmp_path / f"{dpjax.init().rank}.npy"
    np.save(path, normal(dpjax.init().rank, 24, 4))
    with pytest.raises(ValueError, match="same files"):
        built()[0](np.load(path, mmap_mode="r"))


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, ("x", "y")), jax.P("y", "x")])
def test_parameters_that_the_user_sharded_stay_usable(spec):
    mesh, w = jax.make_mesh((2, 2), ("x", "y")), normal(0, 8, 4)
    given = jax.device_put(w, jax.NamedSharding(mesh, spec))
    init, step = built(loss_fn=lambda w, x: x @ w)
    state = init(given)
    assert share(state.params) == 1 / 4
    assert_close(state.params, w, 0)
    step(state, np.ones((4, 8)))
    assert_close(given, w, 0)


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize("group", [True, 2])
def test_evaluate_and_predict(group):
    if mesh_of(4).size % group:
        pytest.skip("the job's devices make no such groups")

    def scores(params, ids):
        return {"loss": decoder()(params, ids).mean() + (params["head"] ** 2).sum() / 100}

    params, ids = weights(), tokens(0)
    state, data = built(group=group)[0](params), [mine(ids[:8]), mine(ids[8:])]
    assert_close(dpjax.evaluate(scores, state, data), scores(params, ids))
    assert_close(dpjax.predict(decoder(), state.params, data), decoder()(params, ids))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "restored"),
    [((4, True), (6, 3)), ((8, 2), (2, False)), ((3, False), (8, True)), ((4, 2), (4, 2))],
)
def test_checkpoints_move_between_layouts(saved, restored, tmp_path):
    params, batches = weights(inner=35) | {"odd": normal(0, 35, 35)}, [tokens(0), tokens(1)]

    def loss_fn(params, ids):
        return decoder()(params, ids).mean() * jnp.cos(params["odd"]).mean()

    init, step = built(*saved, loss_fn)
    dpjax.Checkpoints(tmp_path).save(step(init(params), batches[0])[0])
    init, step = built(*restored, loss_fn)
    state = step(dpjax.Checkpoints(tmp_path).restore(init(params)), batches[1])[0]
    assert_close(state.params, train_plainly(loss_fn, CLIPPED, params, batches)[0])


def test_checksums_are_those_of_the_flat_array_and_gather_nothing():
    x = normal(0, 3, 8, 5)
    split = jax.device_put(x, jax.NamedSharding(mesh_of(4), jax.P(None, "data")))
    words = x.view(np.uint32).ravel()
    options = (None,), (True,)
    assert sums([split], *options)[0, 0] == (words * np.arange(1, 2 * x.size, 2)).sum() % 2**32
    assert (sums([split], *options) == sums([x], *options)).all()
    module = parse(sums.lower([split], *options).compile().as_text())
    assert sum(c.nbytes for c in collectives_of(module)) <= 4 * 16  # Each device's four sums.


def test_a_state_of_another_layout_is_named():
    state = built(group=False)[0](weights())
    with pytest.raises(ValueError, match="the init that came with this step"):
        built()[1](state, tokens(0))


@pytest.mark.slow
@pytest.mark.parametrize("group", [True, 2])
def test_a_step_inside_the_users_jit(group):
    (init, step), batch = built(group=group), dpjax.shard(tokens(0, 8), mesh=mesh_of(4))
    run = jax.jit(lambda state: jax.lax.scan(lambda s, _: step(s, batch), state, length=2)[0])
    mean = lambda *args: decoder()(*args).mean()  # noqa: E731
    expected = train_plainly(mean, CLIPPED, weights(), [tokens(0, 8)] * 2)[0]
    assert_close(step(run(init(weights())), batch)[0].step, 3)
    assert_close(run(init(weights())).params, expected)


def check_model(loss_fn, make, oracle=None):
    init, step = built(loss_fn=loss_fn)
    ids = tokens(0)
    state = step(init(make), ids)[0]
    params = make if jax.tree.leaves(make) != [make] else make()
    expected = train_plainly(oracle or loss_fn, CLIPPED, params, [ids])[0]
    assert_close(jax.tree.leaves(state.params), jax.tree.leaves(expected))
    assert share(max(jax.tree.leaves(state.params), key=np.size)) == 1 / 4
    return state


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(16)(
                nn.MultiHeadAttention(2, use_bias=False)(nn.LayerNorm()(x))
            ), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(96, 16)
            options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}}
            x = nn.scan(nn.remat(Block), length=4, **options)()(embed(ids), None)[0]
            return (embed.attend(x) ** 2).mean()

    check_model(Model().apply, lambda: Model().init(jax.random.key(0), tokens(0)))


@pytest.mark.slow
def test_equinox():
    model = eqx.nn.MLP(2, 4, 16, 2, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    check_model(lambda p, x: (jax.vmap(eqx.combine(p, rest))(x / 96) ** 2).mean(), params)


@pytest.mark.slow
def test_an_abstract_nnx_model():
    nnx = need_nnx()

    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.embed = nnx.Embed(96, 16, rngs=rngs)
            self.layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 4)
            )
            self.dropout = nnx.Dropout(0.0, rngs=rngs)

        def __call__(self, ids):
            loop = nnx.scan(lambda x, f: jnp.tanh(f(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return (self.dropout(loop(self.embed(ids), self.layers)) ** 2).mean()

    def oracle(params, ids):
        graph, _, rest = nnx.split(Model(), nnx.Param, ...)
        return nnx.merge(graph, params, rest)(ids)

    model = nnx.eval_shape(Model)
    loss_fn, _, _ = dpjax.nnx.split(model, lambda model, ids: model(ids))
    state = check_model(loss_fn, lambda: nnx.state(Model(), nnx.Param), oracle)
    dpjax.nnx.update(model, dataclasses.replace(state, model_state=None))
    assert share(model.embed.embedding[...]) == 1 / 4
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(nnx.state(model)))


@pytest.mark.parametrize(
    ("hosts", "size", "follows"),
    [("aabb", 2, True), ("aabbccdd", 4, True), ("abab", 2, False), ("aaabbb", 2, False)],
)
def test_groups_should_follow_hosts(hosts, size, follows):
    assert follow_hosts(hosts, size) is follows


@pytest.mark.slow
@pytest.mark.everywhere
def test_the_users_own_check_takes_the_option():
    options = {"mesh": mesh_of(4), "shard_params": True, "sparse": "table"}
    dpjax.testing.assert_matches_single_device(
        decoder(), CLIPPED, weights(), mine(tokens(0)), **options
    )
