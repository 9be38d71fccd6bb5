"""Checking a step's exactness: that many devices give what one device gives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._collectives.shards import unpadded
from dpjax._core.dtypes import is_inexact
from dpjax._core.optimizers import updates_of
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, by_path, from_paths, listing, named_leaves, overlaid, without
from dpjax._data.batch import Batch, local_blocks, on_rows
from dpjax._data.shard import shard
from dpjax._embeddings.lazy_update import touched
from dpjax._execute.replicate import digest, on_mesh, placed_extra
from dpjax._host.objects import to_host
from dpjax._jaxpr.primitives import equations, is_collective
from dpjax._loss.micro_batches import row_keys
from dpjax._loss.padding import PaddingError
from dpjax._loss.types import Context, as_output, call
from dpjax._partition.rows.rowwise import declared_operands
from dpjax._runtime.compat import is_tracing, tracing_a_loss
from dpjax._runtime.mesh import data_mesh, replicated, using
from dpjax._step.options import Options
from dpjax._step.plan import Update, plan_step
from dpjax._step.train_step import make_train_step

__all__ = ["assert_matches_single_device"]

_ROWWISE = (
    "Likely cause: a function under dpjax.rowwise in which a row's result depends on other rows, "
    "or on their number. Remove the declaration, or narrow it to the code for which it holds."
)
_PER_PART = (
    "Likely cause: global_batch=False. Each device and micro-batch then sees only its own rows, as "
    "in unsynchronised BatchNorm, draws its own random numbers, and counts every scalar as the "
    "mean over its rows. Leave it out for the one-device result."
)
_COLLECTIVE = (
    "Likely cause: a psum or another collective inside the loss. dpjax reduces over devices "
    "itself, so return this device's per-row losses. If the collective is meant, it needs ctx.mask."
)
_UNKNOWN = (
    "Likely cause: rounding, if the difference is small: pass a larger rtol. Or a kernel whose "
    "result depends on how it is called. Anything else is a fault in dpjax."
)
_OPTIMIZER = (
    "The gradient is right. Likely cause: a collective inside the optimizer, which already sees "
    "the global gradient."
)


# On GPUs the default is TF32, which rounds the two sides' cotangents differently, by 1e-3.
@jax.default_matmul_precision("highest")
def assert_matches_single_device(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    batch: PyTree,
    *,
    model_state: PyTree = None,
    extra: PyTree = None,
    rtol: float | None = None,
    **step_options: Any,
) -> None:
    """Compares one step with plain JAX on one device and the whole batch. Every process calls it.

    It compares the loss, the gradient, the model state and the new parameters, and checks that all
    replicas are equal before and after. It needs two devices or more. Products are taken at the
    highest precision, unless the loss asks for another.

    Args:
        loss_fn: As for `make_train_step`.
        optimizer: As for `make_train_step`.
        params: The parameters, such as `state.params`.
        batch: A `Batch`, or this process's rows. They should differ from each other.
        model_state: As for `init`.
        extra: As for the step.
        rtol: The error allowed, relative to a leaf's largest entry. By default it is 1e-4, or more
            if the loss computes in a lower precision than float32.
        **step_options: Passed to `make_train_step`, except `compression`, which is not exact.

    Raises:
        AssertionError: Naming the leaves that differ and the likely cause.

    Example:
        >>> dpjax.testing.assert_matches_single_device(
        ...     lambda w, x: (w * x) ** 2, optax.sgd(0.1), jnp.ones(()), np.arange(9.0)
        ... )
    """
    mesh = data_mesh(step_options.get("mesh"))
    if mesh.size == 1:
        raise ValueError(
            "there is one device, so nothing could differ. Run the check with "
            "JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4, or under `dpjax run -n 2`."
        )
    _assert_replicas_equal({"params": params, "model_state": model_state}, "before the step")
    # Adam would hide a wrong factor, so the gradient itself is kept for comparison.
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda g, *_: (g, g))
    step_options["compression"] = None
    init, step = make_train_step(loss_fn, optax.chain(keep, optimizer), **step_options)
    state = init(params, model_state=model_state)
    params, model_state = _local(mesh, (state.params, state.model_state))
    batch, seed = shard(batch, mesh=mesh), jax.random.wrap_key_data(jnp.array(to_host(state.key)))
    try:
        state, metrics = step(state, batch, extra)
        is_split = step._function.report(state, batch, placed_extra(mesh, extra)).is_split
    except PaddingError as error:
        raise AssertionError(str(error)) from None
    after = {"params": state.params, "model_state": state.model_state}
    _assert_replicas_equal(after, "in the step")

    rows = _all_rows(batch)
    places = jnp.arange(len(jax.tree.leaves(rows)[0]))
    key, extra = jax.random.fold_in(seed, 0), jax.device_get(extra)
    ctx = Context(key, model_state, places >= 0, row_keys(key, places), jnp.int32(0), extra)
    others = "mesh", "skip_nonfinite", "donate", "norms", "trainable"
    options = Options(mesh, **{name: x for name, x in step_options.items() if name not in others})
    plan = plan_step(options.training(step_options.get("trainable"), loss_fn).checked(), params)
    whole, params = params, without(params, plan.frozen)

    def of_trained(params: PyTree, rows: PyTree, ctx: Context) -> Any:
        return call(loss_fn, overlaid(whole, params), rows, ctx)

    alone = functools.partial(_alone if is_split else _plainly, mesh=mesh)
    reference = alone(functools.partial(_loss_and_gradient, of_trained))
    program = jax.make_jaxpr(reference)(params, rows, ctx)
    rtol = _tolerance(program) if rtol is None else rtol
    expected = reference(params, rows, ctx)
    wanted = by_path(expected["grads"])
    # These leaves are not optimised, but replaced by their gradients.
    replacements = {path: wanted[path] for path in plan.updated_by(Update.OVERWRITE)}
    expected["grads"] = from_paths(params, wanted | {p: 0 * x for p, x in replacements.items()})
    actual = _local(mesh, {"loss": metrics["loss"], "grads": state.opt_state[0], **after})
    compared = "loss", "grads", "model_state"
    found = {name: _mismatches(actual[name], expected[name], name, rtol) for name in compared}
    ours = {name: metrics[name] for name in expected["metrics"]}
    found["metrics"] = _mismatches(ours, expected["metrics"], "metrics", rtol)
    if lines := [line for own in found.values() for line in own]:
        _fail(lines, _likely_cause(program, plan.global_batch))

    def apply(params: PyTree, grads: PyTree, loss: jax.Array) -> PyTree:
        def value_fn(params: PyTree) -> jax.Array:
            return _objective(params, of_trained, rows, ctx)[0]

        updates, _ = updates_of(optimizer, grads, optimizer.init(params), params, loss, value_fn)
        return optax.apply_updates(params, updates)

    moved = by_path(alone(apply)(params, actual["grads"], actual["loss"]))
    for path in plan.tables:  # Idle rows may be left alone.
        grad, own = (by_path(actual[name])[path] for name in ("grads", "params"))
        moved[path] = jnp.where(on_rows(touched(grad), own), moved[path], own)
    moved |= {p: x if x.any() else by_path(params)[p] for p, x in replacements.items()}
    if lines := _mismatches(
        actual["params"], from_paths(whole, by_path(whole) | moved), "params", rtol
    ):
        _fail(lines, _OPTIMIZER)


def _likely_cause(program: Any, global_batch: bool) -> str:
    if any(map(is_collective, equations(program))):
        return _COLLECTIVE
    if not global_batch:
        return _PER_PART
    is_declared = any(declared_operands(eqn) is not None for eqn in equations(program))
    return _ROWWISE if is_declared else _UNKNOWN


def _local(mesh: Mesh, tree: PyTree) -> PyTree:
    """Whole copies of the tree's arrays, on this process's default device."""
    tree = unpadded(tree, mesh)
    with using(mesh):
        tree = jax.jit(lambda tree: tree, out_shardings=replicated(mesh))(tree)
    return jax.tree.map(jnp.array, jax.device_get(tree))


def _tolerance(program: Any) -> float:
    """The default `rtol`: a few roundings of the coarsest type that the program computes in."""
    bits = [23]
    for eqn in equations(program):
        types = [getattr(v.aval, "dtype", bool) for v in eqn.outvars]
        bits += [jnp.finfo(t).nmant for t in types if t in (jnp.bfloat16, jnp.float16)]
        bits.append(eqn.params.get("mantissa_bits", 23))
        # An explicit precision, such as DEFAULT or TF32_TF32_F32, wins over the highest.
        asked = str(eqn.params.get("precision") or "HIGHEST")
        if not ("HIGHEST" in asked or asked.endswith(("F32_F32_F32", "F64_F64_F64"))):
            bits.append(7 if "BF16" in asked else 10)
    return max(1e-4, 8 * 2.0 ** -min(bits))


def _fail(lines: list[str], cause: str) -> None:
    raise AssertionError(f"the step differs from one device:{listing(lines)}{cause}")


def _all_rows(batch: Batch) -> PyTree:
    def whole(x: jax.Array) -> np.ndarray:
        blocks = {k: v for own in host.all_gather_object(local_blocks(x)) for k, v in own.items()}
        return np.concatenate([blocks[start] for start in sorted(blocks)])

    mask = whole(batch.mask)
    return jax.tree.map(lambda x: whole(x)[mask], batch.data)


def _objective(
    params: PyTree, loss_fn: Callable[..., Any], rows: PyTree, ctx: Context
) -> tuple[jax.Array, PyTree]:
    out = call(loss_fn, params, rows, jax.tree.map(lambda x: x, ctx))
    out = as_output(out)
    weight = jnp.ones(out.loss.shape) if out.weight is None else jnp.asarray(out.weight, float)
    total = (jnp.where(weight != 0, out.loss, 0) * weight).sum()
    # Per-row metrics are averaged by dpjax, so only scalars can be wrong.
    scalars = {k: x for k, x in (out.metrics or {}).items() if getattr(x, "shape", None) == ()}
    scalars = jax.tree.map(lambda x: x.astype(float), scalars)
    state = ctx.model_state if out.model_state is None else out.model_state
    return total / weight.sum(), {"model_state": state, "metrics": scalars}


def _alone(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """`fn` on one device, where collectives over the data axis change nothing."""
    one = Mesh(mesh.local_devices[:1], (AXIS,))
    fn = tracing_a_loss(AXIS)(fn)
    return jax.jit(jax.shard_map(fn, mesh=one, in_specs=P(), out_specs=P(), check_vma=False))


def _plainly(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """`fn` on whole arrays, for code that `shard_map` refuses and that may name the mesh."""

    def run(*args: PyTree) -> PyTree:
        args = args if is_tracing() else on_mesh(mesh, args=args)["args"]
        with using(mesh), tracing_a_loss(AXIS):
            results = jax.jit(fn, out_shardings=replicated(mesh))(*args)
        return results if is_tracing() else _local(mesh, results)

    return run


def _loss_and_gradient(loss_fn: Callable[..., Any], params: PyTree, *rest: PyTree) -> PyTree:
    (loss, more), grads = jax.value_and_grad(_objective, has_aux=True)(params, loss_fn, *rest)
    return {"loss": loss, "grads": grads, **more}


def _mismatches(actual: PyTree, expected: PyTree, root: str, rtol: float) -> list[str]:
    wanted = [to_host(x) for x in jax.tree.leaves(expected)]
    sizes = [float(np.abs(x[np.isfinite(x)].astype(complex)).max(initial=0)) for x in wanted]
    lines = []
    for (name, x), y, size in zip(named_leaves(actual, root).items(), wanted, sizes, strict=True):
        # A leaf that is zero in theory, like the gradient of a bias before BatchNorm, is noise.
        allowed = 0.0
        if is_inexact(y):
            allowed = max(rtol, 4 * float(jnp.finfo(y.dtype).eps)) * max(size, max(sizes) / 20)
        x, y = to_host(x).astype(complex).ravel(), y.astype(complex).ravel()
        errors = np.where(x == y, 0, np.nan_to_num(np.abs(x - y), nan=np.inf))
        if errors.max(initial=0) > allowed:
            got, want = (np.real_if_close(z[errors.argmax()]) for z in (x, y))
            lines.append(f"{name}: {got:.6g}, where one device gives {want:.6g}")
    return lines


def _assert_replicas_equal(trees: dict[str, PyTree], when: str) -> None:
    own = {
        name: {digest(shard.data) for shard in x.addressable_shards}
        for root, tree in trees.items()
        for name, x in named_leaves(tree, root).items()
        if isinstance(x, jax.Array) and x.is_fully_replicated and len(x.sharding.device_set) > 1
    }
    everyone = host.all_gather_object(own)
    if drifted := [name for name in own if len(set().union(*(e[name] for e in everyone))) > 1]:
        raise AssertionError(
            f"the replicas of these leaves have drifted apart {when}:{listing(drifted)}"
            "Likely cause: an update that differs by device or process, such as a gradient that "
            "was not reduced in a shard_map of your own, or an optimizer that reads the rank."
        )
