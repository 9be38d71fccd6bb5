"""Checks that a loss keeps the rule: many devices give what one device gives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._collectives.pieces import unpadded
from dpjax._data.batch import Batch, local_blocks, on_rows
from dpjax._data.shard import shard
from dpjax._host.objects import to_host
from dpjax._train.lazy import touched
from dpjax._train.objective import Context, Output, call
from dpjax._train.options import table_paths
from dpjax._train.padding import PaddingError
from dpjax._train.state import digest
from dpjax._train.step import make_train_step
from dpjax._train.tables import find_tables
from dpjax._trees import PyTree, is_inexact, listing, named_leaves
from dpjax._world.join import AXIS
from dpjax._world.mesh import data_mesh, replicated

__all__ = ["assert_matches_single_device"]

_COUPLED = (
    "Likely cause: the loss couples rows, and so sees only one device's or micro-batch's. For "
    "BatchNorm, use dpjax.linen.BatchNorm or dpjax.nnx.BatchNorm with mask=ctx.mask, and "
    "accumulate=1. A scalar loss must be the mean over the rows, not their sum; a mean over "
    "tokens needs Output(losses, weight=token_mask)."
)
_COLLECTIVE = (
    "Likely cause: a psum or another collective inside the loss. dpjax reduces over devices "
    "itself, so return this device's per-row losses. If the collective is meant, as in BatchNorm, "
    "it needs ctx.mask and accumulate=1, and nothing else may couple the rows."
)
_STATE = (
    "Likely cause: unsynchronised BatchNorm or other statistics of one device's rows. Use "
    "dpjax.linen.BatchNorm or dpjax.nnx.BatchNorm with mask=ctx.mask, and accumulate=1."
)
_OPTIMIZER = (
    "The gradient is right. Likely cause: a collective inside the optimizer, which already sees "
    "the global gradient."
)


def assert_matches_single_device(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    batch: PyTree,
    *,
    model_state: PyTree = None,
    rtol: float = 1e-4,
    **step_options: Any,
) -> None:
    """Compares one step with plain JAX on one device and the whole batch. Every process calls it.

    It compares the loss, the gradient, the model state and the new parameters, and checks that all
    replicas are equal before and after. It needs two devices or more, and a loss without dropout.

    Args:
        loss_fn: As for `make_train_step`.
        optimizer: As for `make_train_step`.
        params: The parameters, such as `state.params`.
        batch: A `Batch`, or this process's rows. They should differ from each other.
        model_state: As for `init`.
        rtol: The error allowed, relative to a leaf's largest entry. Raise it for bfloat16 compute.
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
    params, model_state = jax.tree.map(jnp.array, jax.device_get((state.params, state.model_state)))
    batch = shard(batch, mesh=mesh)
    try:
        state, metrics = step(state, batch)
    except PaddingError as error:
        raise AssertionError(str(error)) from None
    after = {"params": state.params, "model_state": state.model_state}
    _assert_replicas_equal(after, "in the step")

    rows = _all_rows(batch)
    reference = _one_device(loss_fn, mesh)
    expected = reference(params, model_state, rows, jax.random.key(0))
    other = reference(params, model_state, rows, jax.random.key(1))
    if _mismatches(other["loss"], expected["loss"], "loss", rtol / 10):
        raise AssertionError(
            "the loss depends on ctx.key, whose streams differ by device, so one device cannot "
            "repeat it. Switch off dropout and other noise for this check."
        )
    grads = jax.device_put(unpadded(state.opt_state[0], mesh), replicated(mesh))
    actual = {"loss": metrics["loss"], "grads": grads, **after}
    actual = jax.tree.map(jnp.array, jax.device_get(actual))
    found = {
        name: _mismatches(actual[name], x, name, rtol)
        for name, x in expected.items()
        if name in actual
    }
    if lines := [line for name in ("loss", "grads", "model_state") for line in found[name]]:
        program = str(jax.make_jaxpr(reference)(params, model_state, rows, jax.random.key(0)))
        collective = "psum" in program or "all_gather" in program
        _fail(lines, _COLLECTIVE if collective else _STATE if found["model_state"] else _COUPLED)

    ours = {name: metrics[name] for name in expected["metrics"]}
    if lines := _mismatches(ours, expected["metrics"], "metrics", rtol):
        _fail(lines, "Likely cause: a scalar metric that is not a mean. Return one value per row.")

    def apply(params: PyTree, grads: PyTree, loss: jax.Array) -> PyTree:
        def value_fn(params: PyTree) -> jax.Array:
            return _objective(params, loss_fn, model_state, rows, jax.random.key(0))[0]

        updates, _ = optax.with_extra_args_support(optimizer).update(
            grads, optimizer.init(params), params, value=loss, grad=grads, value_fn=value_fn
        )
        return optax.apply_updates(params, updates)

    moved = _alone(apply, mesh)(params, actual["grads"], actual["loss"])
    leaves, structure = jax.tree.flatten(moved)
    tables = find_tables(params, table_paths(step_options.get("sparse", ())))
    for n in tables:  # Idle rows may be left alone.
        grad, own = (jax.tree.leaves(actual[name])[n] for name in ("grads", "params"))
        leaves[n] = jnp.where(on_rows(touched(grad), own), leaves[n], own)
    moved = structure.unflatten(leaves)
    if lines := _mismatches(actual["params"], moved, "params", rtol):
        _fail(lines, _OPTIMIZER)


def _fail(lines: list[str], cause: str) -> None:
    raise AssertionError(f"the step differs from one device:{listing(lines)}{cause}")


def _all_rows(batch: Batch) -> PyTree:
    def whole(x: jax.Array) -> np.ndarray:
        blocks = {k: v for own in host.all_gather_object(local_blocks(x)) for k, v in own.items()}
        return np.concatenate([blocks[start] for start in sorted(blocks)])

    mask = whole(batch.mask)
    return jax.tree.map(lambda x: whole(x)[mask], batch.data)


def _objective(
    params: PyTree, loss_fn: Callable[..., Any], model_state: PyTree, rows: PyTree, key: jax.Array
) -> tuple[jax.Array, PyTree]:
    mask = jnp.ones(len(jax.tree.leaves(rows)[0]), bool)
    out = call(loss_fn, params, rows, Context(key, model_state, mask))
    out = out if isinstance(out, Output) else Output(out)
    weight = jnp.ones(out.loss.shape) if out.weight is None else jnp.asarray(out.weight, float)
    total = (jnp.where(weight != 0, out.loss, 0) * weight).sum()
    # Per-row metrics are averaged by dpjax, so only scalars can be wrong.
    scalars = {k: x for k, x in (out.metrics or {}).items() if getattr(x, "shape", None) == ()}
    scalars = jax.tree.map(lambda x: x.astype(float), scalars)
    state = model_state if out.model_state is None else out.model_state
    return total / weight.sum(), {"model_state": state, "metrics": scalars}


def _alone(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """`fn` on one device, where collectives over the data axis change nothing."""
    one = Mesh(mesh.local_devices[:1], (AXIS,))
    return jax.jit(jax.shard_map(fn, mesh=one, in_specs=P(), out_specs=P(), check_vma=False))


def _one_device(loss_fn: Callable[..., Any], mesh: Mesh) -> Callable[..., dict[str, PyTree]]:
    def run(params: PyTree, *rest: PyTree) -> dict[str, PyTree]:
        (loss, more), grads = jax.value_and_grad(_objective, has_aux=True)(params, loss_fn, *rest)
        return {"loss": loss, "grads": grads, **more}

    return _alone(run, mesh)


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
