"""Global gradients for loops of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dpjax._collectives.costs import BucketBytes
from dpjax._collectives.low_rank import PowerSGD
from dpjax._collectives.sparse import from_dense, is_sparse, map_values
from dpjax._data.batch import Batch
from dpjax._loss.types import Context, Output
from dpjax._train.gradients import global_gradients
from dpjax._train.lazy import touched
from dpjax._train.options import make_options
from dpjax._train.program import Program, Report, placed_extra, refuse_donated
from dpjax._train.state import check_trainable, on_mesh
from dpjax._trees import PyTree, is_key
from dpjax._world.mesh import data_mesh


class ValueAndGrad(Protocol):
    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        key: jax.Array | None = None,
        extra: PyTree = None,
    ) -> tuple[Output, PyTree]: ...


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    bucket_bytes: BucketBytes = "auto",
    compression: Literal["bf16", "fp16"] | None = None,
    sparse: Sequence[str] = (),
    global_batch: bool | None = None,
) -> ValueAndGrad:
    """The machinery of `make_train_step` without the optimizer, for GANs and other custom loops.

    The options are those of `make_train_step`.

    Returns:
        `(params, batch, *, model_state=None, key=None, extra=None) -> (Output, grads)`.
        The `Output` holds the global loss, total weight, metrics and model state. The arguments
        other than `batch` must be the same on every process. Without a `key`, every call draws the
        same random numbers. The gradient of a `sparse` table is a `SparseRows`.

    Example:
        >>> output, grad = dpjax.value_and_grad(lambda w, x: w * x)(2.0, np.array([1.0, 2.0, 3.0]))
        >>> float(output.loss), float(grad)
        (4.0, 2.0)
    """
    mesh = data_mesh(mesh)
    if isinstance(compression, PowerSGD):
        raise ValueError(
            "PowerSGD keeps state between steps, and value_and_grad has none. "
            'Use make_train_step, or compression="bf16".'
        )
    options = make_options(mesh, accumulate, bucket_bytes, compression, sparse, False, global_batch)

    def body(
        given: dict[str, PyTree], batch: Batch, extra: PyTree, count: int | None
    ) -> tuple[PyTree, Report]:
        check_trainable(given["params"])
        key = jax.random.key(0) if given["key"] is None else given["key"]
        key = key if is_key(key) else jax.random.wrap_key_data(key)
        ctx = Context(key, given["model_state"], None, step=jnp.zeros((), jnp.int32), extra=extra)
        result = global_gradients(loss_fn, options, given["params"], ctx, batch, count)
        leaves, structure = jax.tree.flatten(result.grads, is_sparse)
        for n, grad in enumerate(leaves):
            grad = map_values(lambda g: jnp.where(result.counts, g, 0), grad)
            if n in result.overwrites:
                own = jax.tree.leaves(given["params"])[n]
                grad = jnp.where(result.counts, result.overwrites[n], own).astype(own.dtype)
            dense = n in result.tables and not is_sparse(grad)
            leaves[n] = from_dense(grad, touched(grad)) if dense else grad
        return (result.output, structure.unflatten(leaves)), result.report

    program = Program(body, mesh, options=vars(options), loss=lambda results: results[0].loss)

    def apply(
        params: PyTree,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        key: jax.Array | None = None,
        extra: PyTree = None,
    ) -> tuple[Output, PyTree]:
        refuse_donated({"params": params, "model_state": model_state})
        given = on_mesh(mesh, params=params, model_state=model_state, key=key)
        return program(given, batch, placed_extra(mesh, extra))[0]

    return apply
