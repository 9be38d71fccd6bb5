"""The global gradient: a step without its optimizer. `value_and_grad` offers it to custom loops."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.cost_model import BucketBytes
from dpjax._collectives.sparse_rows import from_dense, is_sparse, map_values
from dpjax._core.dtypes import is_key
from dpjax._core.errors import CannotSplit
from dpjax._core.per_row import carried_rows
from dpjax._core.trees import PyTree, by_path, from_paths, without
from dpjax._data.batch import note_trained
from dpjax._embeddings.lazy_update import touched
from dpjax._execute.replicate import on_mesh, placed_extra, refuse_donated
from dpjax._execute.spmd_function import Call, Report, SpmdFunction
from dpjax._loss.types import Context, Output
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import data_mesh
from dpjax._step import replicas
from dpjax._step.gradients import Differentiate, Inputs, in_order, split_gradients, whole_gradients
from dpjax._step.options import Options
from dpjax._step.plan import StepPlan, Update, plan_step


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
    global_batch: bool = True,
    trainable: Any = None,
) -> ValueAndGrad:
    """The machinery of `make_train_step` without the optimizer, for GANs and other custom loops.

    The options are those of `make_train_step`.

    Returns:
        `(params, batch, *, model_state=None, key=None, extra=None) -> (Output, grads)`.
        The `Output` holds the global loss, total weight, metrics and model state. The arguments
        other than `batch` must be the same on every process. The gradient of a `sparse` table is a
        `SparseRows`, and that of a frozen leaf is None.

        `key` is the loss's `ctx.key`. Without one, successive calls take `jax.random.key(0)`,
        `jax.random.key(1)` and so on. Inside your own `jit`, a loss that draws must be given one.

    Example:
        >>> output, grad = dpjax.value_and_grad(lambda w, x: w * x)(2.0, np.array([1.0, 2.0, 3.0]))
        >>> float(output.loss), float(grad)
        (4.0, 2.0)
    """
    mesh = data_mesh(mesh)
    options = Options(mesh, accumulate, bucket_bytes, compression, sparse, global_batch)
    options = options.training(trainable, loss_fn).checked(has_state=False)

    def on_each_device(call: Call) -> tuple[PyTree, Report]:
        plan = plan_step(options, call.state["params"])
        return in_order(plan, lambda plan: run(split_gradients, plan, call))

    def under_plain_jit(call: Call, why: CannotSplit) -> tuple[PyTree, Report]:
        differentiate = functools.partial(whole_gradients, why, options.needing_split())
        return run(differentiate, plan_step(options, call.state["params"]), call)

    def run(differentiate: Differentiate, plan: StepPlan, call: Call) -> tuple[PyTree, Report]:
        params, model_state, key = (call.state[name] for name in ("params", "model_state", "key"))
        is_counted = key is None
        key = jax.random.key(call.state["calls"]) if is_counted else key
        key = key if is_key(key) else jax.random.wrap_key_data(key)
        ctx = Context(key, model_state, None, step=jnp.zeros((), jnp.int32), extra=call.extra)
        inputs = Inputs(ctx, call.batch, call.real_rows, carried_rows(model_state), is_counted)
        result = differentiate(loss_fn, plan, params, inputs, {})
        grads = dict.fromkeys(plan.frozen)
        for path, x in by_path(without(params, plan.frozen)).items():
            update = result.plan.params[path].update
            grad, idle = result.grads[path], x if update is Update.OVERWRITE else 0
            grad = map_values(functools.partial(_if_weighted, result.has_weight, idle), grad)
            whole_table = update is Update.LAZY and not is_sparse(grad)
            grads[path] = from_dense(grad, touched(grad)) if whole_table else grad
        return (result.output, from_paths(params, grads)), result.report

    bodies, calls = (on_each_device, under_plain_jit), itertools.count()
    function = SpmdFunction(*bodies, mesh, options=options.terms(), loss=lambda out: out[0].loss)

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
        given["calls"] = np.uint32(0 if is_tracing() else next(calls)) if key is None else None
        if is_tracing() and mesh.is_multi_process:
            replicas.check_in_program(given["params"], P(), mesh)
        results, report = function(given, batch, placed_extra(mesh, extra))
        if report.reads_key and is_tracing():
            raise ValueError(
                "the loss draws from ctx.key or ctx.row_keys, and inside your jit every call would "
                "draw the same numbers. Pass a new key= to each call."
            )
        note_trained(batch)
        return results

    return apply


def _if_weighted(has_weight: jax.Array | bool, otherwise: Any, grad: jax.Array) -> jax.Array:
    return jnp.where(has_weight, grad, otherwise)
