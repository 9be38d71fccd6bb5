import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from tests.failing import raises_when_run
from tests.oracle import (
    Compilations,
    assert_close,
    by_hand,
    mesh_of,
    mine,
    mlp_batch,
    mlp_errors,
    mlp_loss,
    mlp_objective,
    mlp_params,
    normal,
    train,
    train_plainly,
)

everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1, momentum=0.9)


def linear(w, x):
    return w * x


def check_rule(rows, optimizer=SGD, **options):
    batches = [mlp_batch(seed, n) for seed, n in enumerate(rows)]
    state, losses = train(mlp_loss, optimizer, mlp_params(), batches, **options)
    expected = train_plainly(mlp_objective, optimizer, mlp_params(), batches)
    assert_close((state.params, losses), expected)
    assert state.step == len(rows)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("devices", [1, 2, 3, pytest.param(4, marks=everywhere), 8])
def test_five_steps_equal_one_device(devices, accumulate):
    check_rule([24, 23, 13, 1, 7], mesh=mesh_of(devices), accumulate=accumulate)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 4), st.integers(1, 400))
@pytest.mark.slow
def test_any_split_equals_one_device(rows, devices, accumulate, bucket_bytes):
    check_rule([rows], mesh=mesh_of(devices), accumulate=accumulate, bucket_bytes=bucket_bytes)


@everywhere
def test_gradient_is_the_mean():
    out, grad = dpjax.value_and_grad(linear, mesh=mesh_of(4))(1.0, mine(np.float32([1, 2, 3, 4])))
    assert (grad, out.loss, out.weight) == (2.5, 2.5, 4)


def test_micro_batches_count_by_their_rows():
    batch = by_hand(np.float32([4, 9, 9, 0, 0, 0]), [1, 0, 0, 1, 1, 1], mesh_of(1))
    assert dpjax.value_and_grad(linear, mesh=mesh_of(1), accumulate=2)(1.0, batch)[1] == 1


@everywhere
@pytest.mark.parametrize("scalar", [False, True])
def test_a_device_without_tokens(scalar):
    def loss_fn(w, batch):
        losses, tokens = w * batch["x"], batch["tokens"]
        if scalar:
            return dpjax.Output((losses * tokens).sum() / tokens.sum(), tokens.sum())
        return dpjax.Output(losses, tokens)

    batch = {"x": np.float32([[7, 7], [2, 4]]), "tokens": np.float32([[0, 0], [1, 1]])}
    out, grad = dpjax.value_and_grad(loss_fn, mesh=mesh_of(2))(1.0, mine(batch))
    assert (out.loss, grad) == (3, 3)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("rows", [0, 6])
def test_zero_weight_changes_nothing(rows):
    init, step = dpjax.make_train_step(mlp_loss, optax.adamw(0.1))
    state, _ = step(init(mlp_params()), mine(mlp_batch(0, 6)))
    before = jax.tree.map(np.array, (state.params, state.opt_state))
    state, metrics = step(state, mine(mlp_batch(1, rows) | {"tokens": np.zeros((rows, 4), bool)}))
    assert_close((state.params, state.opt_state), before, 0)
    assert (metrics["loss"], state.step) == (0, 2)


@everywhere
def test_an_empty_batch_changes_nothing():
    state, losses = train(linear, optax.adamw(0.1), 1.0, [np.ones(0)])
    assert (state.params, state.opt_state[0].count, losses[0]) == (1, 0, 0)


@everywhere
def test_clipping_comes_after_reducing():
    optimizer = optax.chain(optax.clip_by_global_norm(2), optax.sgd(1))
    state, _ = train(linear, optimizer, 0.0, [np.float32([10, -8])], mesh=mesh_of(2))
    assert state.params == -1


@everywhere
def test_all_devices_skip_alike():
    def loss_fn(w, x, ctx):
        return dpjax.Output(w * x, model_state=ctx.model_state + 1)

    init, step = dpjax.make_train_step(loss_fn, optax.adam(1), skip_nonfinite=True)
    state, metrics = step(init(1.0, model_state=0), mine(np.float32([1, 2, 3, 4])))
    assert not metrics["skipped"] and state.params != 1
    before = jax.tree.map(np.array, (state.params, state.opt_state, state.model_state))
    state, metrics = step(state, mine(np.float32([1, 2, 3, np.nan])))
    assert metrics["skipped"] and state.step == 2
    for device in range(len(state.params.addressable_shards)):
        own = jax.tree.map(lambda x, i=device: x.addressable_data(i), state)
        assert_close((own.params, own.opt_state, own.model_state), before, 0)


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 512), (8, 64)])
def test_bfloat16_sums_do_not_saturate(devices, accumulate):
    fn = dpjax.value_and_grad(linear, mesh=mesh_of(devices), accumulate=accumulate)
    out, grad = fn(jnp.bfloat16(1), np.ones(512, jnp.bfloat16))
    assert (out.weight, out.loss, grad, grad.dtype) == (512, 1, 1, jnp.bfloat16)


def test_float16_gradients_do_not_overflow():
    fn = dpjax.value_and_grad(linear, mesh=mesh_of(2))
    assert fn(jnp.float16(1), np.full(16, 32768, np.float16))[1] == 32768


@pytest.mark.parametrize("weight", [1e-8, 1e5])
def test_float16_compute_with_extreme_weights(weight):
    def loss_fn(w, x):
        return dpjax.Output(w.astype(jnp.float16) * x, jnp.full(x.shape, weight))

    grad = dpjax.value_and_grad(loss_fn, mesh=mesh_of(2))(1.0, np.float16([1, 2, 6]))[1]
    assert_close(grad, 3.0, 5e-3)


def test_optimizer_state_is_never_truncated():
    optimizer = optax.GradientTransformation(lambda _: 0, lambda g, total, _: (g, total + g))
    with pytest.raises(TypeError, match="opt_state starts as int32"):
        train(linear, optimizer, 1.0, [np.ones(8)])


def test_bfloat16_compute_on_float32_parameters():
    def errors(params, batch):
        return mlp_errors(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, batch)))

    params, batch = mlp_params(), mlp_batch(0, 21)
    _, grads = dpjax.value_and_grad(errors)(params, batch)
    assert grads["w1"].dtype == np.float32
    assert_close(grads, jax.grad(lambda p: mlp_errors(p, batch).mean())(params), 0.05)


def test_complex_parameters():
    def losses(w, x):
        return abs(w * x - 1j) ** 2

    w, x = np.complex64([1 + 2j, 3]), normal(0, 11, 2)
    assert_close(dpjax.value_and_grad(losses)(w, x)[1], jax.grad(lambda w: losses(w, x).mean())(w))


@everywhere
def test_metrics_are_global_means():
    def loss_fn(params, batch):
        metrics = {
            "like_loss": batch["y"],
            "rows": batch["x"][:, 0] > 0,
            "nested": {"pair": (batch["x"], batch["x"] ** 2)},
            "constant": params["b1"].sum(),
        }
        return mlp_loss(params, batch)._replace(metrics=metrics)

    params, b = mlp_params(), mlp_batch(0, 13)
    init, step = dpjax.make_train_step(loss_fn, SGD, accumulate=2)
    expected = {
        "loss": mlp_objective(params, b),
        "like_loss": b["y"][b["tokens"]].mean(),
        "rows": (b["x"][:, 0] > 0).mean(),
        "nested": {"pair": (b["x"] ** 3).sum() / (b["x"] ** 2).sum()},
        "constant": params["b1"].sum(),
    }
    assert_close(step(init(params), mine(b))[1], expected)


@pytest.mark.slow
@everywhere
def test_keys_differ_by_device_step_and_micro_batch():
    def loss_fn(w, row, ctx):
        return w[row] * jax.random.uniform(ctx.key, row.shape)

    def draws(seed):
        init, step = dpjax.make_train_step(loss_fn, optax.sgd(1), mesh=mesh, accumulate=2)
        state, seen = init(np.zeros(8, np.float32), seed=seed), []
        for _ in range(2):
            state, _ = step(state, by_hand(np.arange(8), [1] * 8, mesh))
            seen += np.asarray(state.params).tolist()
            state = dataclasses.replace(state, params=state.params * 0)
        return seen

    mesh = mesh_of(4)
    first = draws(0)
    assert len({*first, *draws(2**32)}) == 32
    assert first == draws(0)


@everywhere
def test_replicas_start_from_process_zero():
    rank = dpjax.init().rank
    params = {"w": jnp.asarray(normal(rank, 300, 40))}
    init, step = dpjax.make_train_step(lambda p, x: p["w"].sum() * x, SGD)
    state = init(params, model_state={"n": rank, "key": jax.random.key(rank)}, seed=rank)
    assert_close(state.params["w"], normal(0, 300, 40), 0)
    assert state.model_state["n"] == 0 and not jax.random.key_data(state.model_state["key"]).any()
    assert len({x.tobytes() for x in dpjax.host.all_gather(state.key)}) == 1
    step(state, np.ones(4))
    assert_close(params["w"], normal(rank, 300, 40), 0)  # Donation has left the caller's alone.


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("accumulate", [1, 2])
def test_nan_in_masked_rows_reaches_nothing(accumulate):
    real = mlp_batch(0, 8)
    mask = np.array([0, 0, 1, 0, 0, 0, 1, 1], bool)
    data = real | {"x": np.where(mask[:, None], real["x"], np.float32(np.nan))}
    fn = dpjax.value_and_grad(mlp_loss, mesh=mesh_of(4), accumulate=accumulate)
    out, grads = fn(mlp_params(), by_hand(data, mask, mesh_of(4)))
    kept = jax.tree.map(lambda x: x[mask], real)
    assert_close((out.loss, grads), jax.value_and_grad(mlp_objective)(mlp_params(), kept))


@everywhere
@pytest.mark.parametrize("size", [None, 6])
def test_a_process_without_rows(size):
    batch = mlp_batch(0, 3)
    last = dpjax.init().rank == dpjax.init().size - 1
    placed = dpjax.shard(jax.tree.map(lambda x: x[: 3 * last], batch), size=size)
    grads = dpjax.value_and_grad(mlp_loss)(mlp_params(), placed)[1]
    assert_close(grads, jax.grad(mlp_objective)(mlp_params(), batch))


def test_control_flow_in_the_loss():
    def losses(w, x):
        h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h * w + x), None), jnp.zeros_like(x), w)
        return jax.lax.cond(w[0] > 0, lambda: jax.checkpoint(jnp.sin)(h), lambda: jnp.ones(h.shape))

    w, x = np.float32([0.5, -1, 2]), normal(0, 13)
    assert_close(dpjax.value_and_grad(losses)(w, x)[1], jax.grad(lambda w: losses(w, x).mean())(w))


@pytest.mark.parametrize("linesearch", ["zoom", "backtracking"])
@pytest.mark.slow
def test_line_searches_see_the_global_loss(linesearch):
    optimizer = optax.lbfgs(linesearch=getattr(optax, f"scale_by_{linesearch}_linesearch")(10))
    params, batch = mlp_params(), mlp_batch(0, 13)
    value, grad = jax.value_and_grad(mlp_objective)(params, batch)
    extra = {"value": value, "grad": grad, "value_fn": lambda p: mlp_objective(p, batch)}
    updates, _ = optimizer.update(grad, optimizer.init(params), params, **extra)
    state, _ = train(mlp_loss, optimizer, params, [batch], mesh=mesh_of(3))
    assert_close(state.params, optax.apply_updates(params, updates))


@everywhere
@pytest.mark.parametrize("source", ["batches", "arrays"])
def test_one_compilation_for_a_whole_run(source):
    data = mlp_batch(0, 45)
    batches = list(dpjax.batches(data, 16, epochs=2))
    if source == "arrays":
        batches = [mine(mlp_batch(0, rows)) for rows in (16, 16, 13, 16, 2)]
    init, step = dpjax.make_train_step(mlp_loss, optax.inject_hyperparams(optax.adam)(0.1))
    state = init(mlp_params() | {"unused": jnp.asarray(1.0)})
    with Compilations() as compilations:
        state, _ = step(state, batches[0])
    assert compilations.count >= 1
    with Compilations() as compilations:
        for batch in batches[1:]:
            state, _ = step(state, batch)
    assert compilations.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 4])
def test_200_small_leaves_take_one_all_reduce(accumulate):
    def loss_fn(params, x):
        loss = sum((p * x).sum(1) for p in params)
        return dpjax.Output(loss, metrics={"twice": 2 * loss})

    init, step = dpjax.make_train_step(loss_fn, SGD, accumulate=accumulate)
    text = step.lower(init([normal(i, 5) for i in range(200)]), normal(0, 64, 5)).as_text()
    assert text.count("stablehlo.all_reduce") == 1
    assert accumulate == 1 or text.index("stablehlo.all_reduce") > text.index("stablehlo.while")


def test_buckets_stay_apart_when_compiled():
    def loss_fn(params, x):
        return sum(jnp.sin(p * x).sum(1) for p in params)

    init, step = dpjax.make_train_step(loss_fn, SGD, bucket_bytes=1024)
    state, x = init([normal(i, 200) for i in range(3)]), normal(0, 8, 200)
    table = str(step.explain(state, x)).partition("\nreduction")[2]
    assert table.count("\nall-reduce   ") == 4  # The lines of compiled collectives.
    assert table.count("800") == 6 and "grads[2]" in table
    outer = jax.jit(step, compiler_options=step.compiler_options)
    assert outer.lower(state, x).compile().as_text().count(" all-reduce(") == 4


@everywhere
def test_lower_takes_shapes():
    init, step = dpjax.make_train_step(mlp_loss, SGD)
    state, batch = jax.eval_shape(init, mlp_params()), dpjax.shard(mine(mlp_batch(0, 13)))
    if dpjax.init().size == 1:
        batch = jax.eval_shape(lambda: mlp_batch(0, 13))
    compiled = step.lower(state, batch).compile()
    state, metrics = compiled(init(mlp_params()), dpjax.shard(mine(mlp_batch(0, 13))))
    assert_close(metrics["loss"], mlp_objective(mlp_params(), mlp_batch(0, 13)))


@pytest.mark.slow
@everywhere
def test_inside_jit_and_scan():
    data = mlp_batch(0, 29)
    batches = list(dpjax.batches(data, 10))
    init, step = dpjax.make_train_step(mlp_loss, SGD)

    @jax.jit(compiler_options=step.compiler_options)
    def run(state, first, *rest):
        state, _ = step(state, first)
        return jax.lax.scan(step, state, jax.tree.map(lambda *x: jnp.stack(x), *rest))[0]

    parts = [jax.tree.map(lambda x, i=i: x[i : i + 10], data) for i in (0, 10, 20)]
    expected, _ = train_plainly(mlp_objective, SGD, mlp_params(), parts)
    assert_close(run(init(mlp_params()), *batches).params, expected)


def test_plain_arrays_inside_scan():
    batches = [mlp_batch(i, 13) for i in range(3)]
    init, step = dpjax.make_train_step(mlp_loss, SGD)
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches)
    state, _ = jax.lax.scan(step, init(mlp_params()), stacked)
    assert_close(state.params, train_plainly(mlp_objective, SGD, mlp_params(), batches)[0])


@pytest.mark.parametrize("shape", [{"data": 4}, {"batch": 4}, {"data": 4, "model": 1}])
def test_the_users_own_explicit_mesh(shape):
    mesh = jax.make_mesh(tuple(shape.values()), tuple(shape), devices=jax.devices()[:4])
    x = np.float32([1, 2, 3, 4, 5])
    with jax.set_mesh(mesh):
        init, step = dpjax.make_train_step(linear, optax.sgd(1), mesh=mesh)
        state, _ = step(init(0.0), next(dpjax.batches(x, 5)))
        state, _ = jax.jit(step)(state, x)
    assert_close(state.params, -6.0)


@pytest.mark.parametrize("donate", [False, True])
def test_donation(donate):
    init, step = dpjax.make_train_step(linear, SGD, donate=donate)
    state = init(1.0)
    step(state, np.ones(8))
    if donate:
        with pytest.raises(RuntimeError, match=r"state\.params was donated.*donate=False"):
            step(state, np.ones(8))
    else:
        assert_close(step(state, np.ones(8))[0].params, 0.9)


@everywhere
def test_a_scalar_loss_as_released_is_exact_or_refused():
    options = {"mesh": mesh_of(4), "global_batch": False}
    init, step = dpjax.make_train_step(lambda w, x: (w * x).mean(), optax.sgd(1), **options)
    share = dpjax.init().size
    state, _ = step(init(0.0), np.full(8 // share, 2.0))
    state, _ = step(state, np.full(4 // share, 1.0))
    for padded in (
        np.ones(3),
        dpjax.shard(np.ones(4 - dpjax.init().rank), size=6, mesh=mesh_of(4)),
    ):
        with pytest.raises(ValueError, match="one loss per row"):
            step(state, padded)
    assert state.params == -3  # The refusal has not cost the state.


def test_a_padded_scalar_loss_inside_jit():
    init, step = dpjax.make_train_step(lambda w, x: (w * x).mean(), optax.sgd(1))
    assert_close(jax.jit(step)(init(0.0), dpjax.shard(np.arange(7)))[0].params, -3.0)
    _, step = dpjax.make_train_step(lambda w, x: (w * x).mean(), optax.sgd(1), global_batch=False)
    assert jax.jit(step)(init(0.0), dpjax.shard(np.ones(8)))[0].params == -1
    with raises_when_run("one loss per row"):
        jax.block_until_ready(jax.jit(step)(init(0.0), dpjax.shard(np.ones(7))))


def test_with_global_batch_false_a_weighted_scalar_must_use_the_mask():
    def masked(w, x, ctx):
        return dpjax.Output((w * x).mean(where=ctx.mask), ctx.mask.sum())

    x = np.float32([1, 2, 6])
    assert_close(dpjax.value_and_grad(masked, mesh=mesh_of(2), global_batch=False)(1.0, x)[1], 3.0)
    for name, blind in {
        "weight of the loss": lambda w, x, ctx: dpjax.Output((w * x).mean(where=ctx.mask), len(x)),
        "the loss": lambda w, x: dpjax.Output((w * x).mean(), len(x)),
        r"metrics\['m'\]": lambda w, x: dpjax.Output(w * x, metrics={"m": x.mean()}),
    }.items():
        with pytest.raises(ValueError, match=f"{name} is a scalar computed without ctx.mask"):
            dpjax.value_and_grad(blind, mesh=mesh_of(2), global_batch=False)(1.0, x)


def test_a_third_parameter_with_a_default_is_not_ctx():
    assert dpjax.value_and_grad(lambda w, x, factor=2: factor * w * x)(1.0, np.ones(3))[1] == 2
    jitted = jax.jit(lambda w, x, ctx: w * x * ctx.mask)
    assert dpjax.value_and_grad(jitted)(1.0, np.ones(3))[1] == 1


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda w, x: (w * x).sum(0), r"the loss has shape \(3,\), but this device has 2 rows"),
        (lambda w, x: x.astype(int), "the loss has dtype int32"),
        (lambda w, x: (w * x, x), "the loss is a tuple.*dpjax.Output"),
        (lambda w, x: None, "the loss is a NoneType"),
        (lambda w, x: dpjax.Output(w * x, x[:, 0]), r"Output.weight has shape \(16,\)"),
        (lambda w, x: dpjax.Output(x, w * x), "weight depends on the parameters"),
        (lambda w, x: dpjax.Output(w * x, metrics={"loss": x}), "the key 'loss'"),
        (lambda w, x: dpjax.Output(w * x, metrics={"m": x.T}), r"metrics\['m'\] has shape"),
        (lambda w, x: dpjax.Output(w * x, model_state={"s": w}), r"\['s'\]: was absent"),
    ],
)
def test_bad_losses(loss_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(loss_fn, SGD, 1.0, [np.ones((16, 3))])


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"n": np.arange(3)}, {}, r"params\['n'\]: int32\s+Convert"),
        ({"f": jnp.tanh}, {}, r"params\['f'\] is a .*equinox.partition"),
        ({}, {}, "params holds no arrays"),
        (1.0, {"accumulate": 0}, "accumulate=0.*at least 1"),
        (1.0, {"bucket_bytes": "big"}, "bucket_bytes='big'"),
        (1.0, {"model_state": {"n": 2**40}}, r"model_state\['n'\].*JAX_ENABLE_X64"),
    ],
)
def test_bad_arguments(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(linear, SGD, params, [], **options)


def test_a_mesh_with_a_model_axis_is_refused():
    with pytest.raises(ValueError, match="'model': 2.*one axis"):
        dpjax.make_train_step(linear, SGD, mesh=jax.make_mesh((4, 2), ("data", "model")))


@everywhere
@pytest.mark.several
@pytest.mark.parametrize("what", ["accumulate", "program"])
def test_steps_that_differ_are_named_before_compiling(what):
    odd = dpjax.init().rank == 1
    rate, accumulate = 1 + (odd and what == "program"), 1 + (odd and what == "accumulate")
    init, step = dpjax.make_train_step(linear, optax.sgd(rate), accumulate=accumulate)
    state = init(0.0)
    with pytest.raises(ValueError, match=rf"(?s){what}: \w+ on rank 0; \w+ on rank 1.*constant"):
        step(state, np.ones(4))
    assert state.step == 0


@everywhere
@pytest.mark.several
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_large_constant_that_differs_is_named(array):
    def first_loss(last):
        frozen = array(np.float32([*[1] * 999, last]))
        init, step = dpjax.make_train_step(jax.jit(lambda w, x: w * x * frozen.mean()), SGD)
        return step(init(1.0), np.ones(4))[1]["loss"]

    with pytest.raises(ValueError, match=r"program: \w+ on rank 0; \w+ on rank 1"):
        first_loss(dpjax.init().rank)
    assert first_loss(1001) == pytest.approx(2)


@everywhere
@pytest.mark.several
def test_processes_that_differ_are_named():
    rank = dpjax.init().rank
    init, _ = dpjax.make_train_step(linear, SGD)
    with pytest.raises(
        ValueError, match=r"\['w'\]: float32\[3\] on rank 0; float32\[4\] on rank 1"
    ):
        init({"w": np.ones(3 + rank)})
    with pytest.raises(ValueError, match=r"params: values with checksum \w+ on rank 0"):
        dpjax.value_and_grad(linear)(float(rank), np.ones(2))


def test_optimizer_state_keeps_the_precision_that_optax_gives_it(tmp_path):
    """Adagrad sums squares of float32 gradients, and bfloat16 would stop counting at 256."""
    cast = optax.stateless(lambda grads, _: optax.tree.cast(grads, jnp.float32))
    optimizer = optax.chain(cast, optax.adagrad(1e-3, initial_accumulator_value=0.0))
    init, step = dpjax.make_train_step(lambda w, x: w * x, optimizer, donate=False)
    first, batch = init(jnp.bfloat16(0)), dpjax.shard(np.ones(8))
    state, _ = jax.lax.scan(lambda state, _: step(state, np.ones(8)), first, length=1000)
    assert jax.tree.leaves(state.opt_state) == [1000]

    # Release 0.1.0 kept such a state, and saved it, in the parameters' dtype.
    narrow = dataclasses.replace(state, opt_state=optax.tree.cast(state.opt_state, jnp.bfloat16))
    with pytest.raises(TypeError, match="starts as bfloat16, and the optimizer returns float32"):
        step(narrow, batch)
    with dpjax.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(narrow)
    restored, _ = step(dpjax.Checkpoints(tmp_path).restore(first), batch)
    assert jax.tree.leaves(restored.opt_state) == [1001]
