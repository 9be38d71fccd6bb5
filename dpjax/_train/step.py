"""The step builder."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from dpjax._collectives.plan import BucketBytes
from dpjax._data.batch import Batch
from dpjax._train.explain import Explanation, explain
from dpjax._train.gradients import global_gradients, make_options
from dpjax._train.program import Program, Report, refuse_donated
from dpjax._train.start import first_state
from dpjax._train.state import TrainState
from dpjax._train.update import is_finite, select, updated
from dpjax._trees import PyTree
from dpjax._world.compat import is_tracing
from dpjax._world.mesh import data_mesh
from dpjax._world.preemption import preemption


class Step:
    """The compiled step that `make_train_step` returns."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Any]]:
        """Starts one step and returns at once. `batch` is a `Batch`, or this process's rows."""
        if not isinstance(state, TrainState):
            raise TypeError(f"state is a {type(state).__name__}. Pass what init(params) returned.")
        if not is_tracing():
            # Before JAX sees it: 0.10 may crash on a deleted array. One leaf tells, at no cost.
            if getattr(state.key, "is_deleted", bool)():
                refuse_donated(state)
            preemption.point(state)
        return self._program(state, batch)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """What keeps the buckets apart. Pass it to a `jax.jit` of your own around the step."""
        return dict(self._program.compiler_options)

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """JAX's `lower`. Both arguments may hold `ShapeDtypeStruct`s."""
        return self._program.trace(state, batch)[0].lower()

    def explain(self, state: TrainState, batch: PyTree) -> Explanation:
        """A table, to print, of the buckets and the collectives that XLA compiled them to."""
        return explain(*self._program.trace(state, batch), self._program.mesh)


def make_train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    bucket_bytes: BucketBytes = "auto",
    sparse: Sequence[str] = (),
    skip_nonfinite: bool = False,
    donate: bool = True,
) -> tuple[Callable[..., TrainState], Step]:
    """Builds a step that gives, on all devices, what one device gives on the whole batch.

    Args:
        loss_fn: `loss_fn(params, batch)` or `loss_fn(params, batch, ctx)`, written for one device.
            It returns one loss for each row, or an `Output`.
        optimizer: Any Optax transformation. It sees the global gradient.
        mesh: The devices to use, if not all of the job's.
        accumulate: The number of micro-batches that each device splits its rows into.
        bucket_bytes: The most bytes of gradient that share a collective.
        sparse: Paths of embedding tables in the parameters, such as `["embed/embedding"]`. Their
            gradients travel as rows, and only rows with a gradient are updated.
        skip_nonfinite: Whether a NaN or infinity in the loss, gradient or model state leaves the
            state as it was. `metrics["skipped"]` tells when.
        donate: Whether a step reuses the memory of the state that it is given.

    Returns:
        `init(params, *, model_state=None, seed=0) -> TrainState` and
        `step(state, batch) -> (state, metrics)`.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        >>> state, metrics = step(init(jnp.zeros(())), np.array([1.0, 2.0, 3.0, 4.0]))
        >>> float(state.params)
        -2.5
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(1e-3).")
    mesh = data_mesh(mesh)
    options = make_options(mesh, accumulate, bucket_bytes, sparse)

    def body(state: TrainState, batch: Batch) -> tuple[PyTree, Report]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        gradients = functools.partial(
            global_gradients, loss_fn, options, model_state=state.model_state, key=key, batch=batch
        )

        def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
            output, grads, *_ = gradients(params)
            return output.loss, grads

        result = gradients(state.params)
        output = result.output
        metrics = {"loss": output.loss, **output.metrics}
        accept, model_state = result.counts, output.model_state
        if skip_nonfinite:
            if "skipped" in metrics:
                raise ValueError("Output.metrics has the key 'skipped', which dpjax fills in.")
            # Reduced values are the same everywhere, so all devices decide alike.
            finite = is_finite(output, result.grads, state.model_state)
            accept, model_state = finite & accept, select(finite, model_state, state.model_state)
            metrics["skipped"] = ~finite
        state = updated(optimizer, state, result, objective, accept)
        state = dataclasses.replace(state, model_state=model_state, step=state.step + 1)
        return (state, metrics), result.report

    shared = vars(options) | {"skip_nonfinite": skip_nonfinite, "donate": donate}
    program = Program(body, mesh, options=shared, loss=lambda results: results[1]["loss"])
    return functools.partial(first_state, optimizer, mesh, options.sparse), Step(program)
