"""The step builder."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._checks import check_flag
from dpjax._collectives.costs import BucketBytes
from dpjax._data.batch import Batch
from dpjax._loss.types import Context
from dpjax._train.explain import Explanation, explain, outline_for
from dpjax._train.gradients import global_gradients
from dpjax._train.layout import check_fit, is_split, state_specs
from dpjax._train.options import Compression, Options, make_options
from dpjax._train.program import REPLICATED, Program, Report, placed_extra, refuse_donated
from dpjax._train.start import Init, first_state
from dpjax._train.state import TrainState
from dpjax._train.update import is_finite, select, updated
from dpjax._trees import PyTree
from dpjax._world.compat import is_tracing
from dpjax._world.h100 import imagined_mesh
from dpjax._world.mesh import data_mesh
from dpjax._world.preemption import preemption


class Step:
    """The compiled step that `make_train_step` returns.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        >>> state, batch = init(0.0), dpjax.shard(np.ones(8))
        >>> table = step.explain(state, batch)
        >>> memory = step.lower(state, batch).compile().memory_analysis()
        >>> state, metrics = jax.jit(step, compiler_options=step.compiler_options)(state, batch)
    """

    def __init__(self, program: Program, build: Callable[[Mesh], tuple[Init, Program]]) -> None:
        self._program, self._build = program, build

    def __call__(
        self, state: TrainState, batch: PyTree, extra: PyTree = None
    ) -> tuple[TrainState, dict[str, Any]]:
        """Starts one step and returns at once. `batch` is a `Batch`, or this process's rows.

        `extra` reaches the loss as `ctx.extra`. It has no rows and must be the same on every
        process. It is neither differentiated nor donated.
        """
        _check_state(state)
        if extra is not None:
            extra = placed_extra(self._program.mesh, extra)
        if is_tracing():
            return self._program(state, batch, extra)[0]
        # Before JAX sees it: 0.10 may crash on a deleted array. One leaf tells, at no cost.
        if getattr(state.key, "is_deleted", bool)():
            refuse_donated(state)
        preemption.point(state)
        results, _ = self._program(state, batch, extra)
        if preemption.on_step:
            preemption.on_step(state, results[0])
        return results

    @property
    def compiler_options(self) -> dict[str, Any]:
        """What keeps the buckets apart. Pass it to a `jax.jit` of your own around the step."""
        return dict(self._program.compiler_options)

    def lower(self, state: TrainState, batch: PyTree, extra: PyTree = None) -> jax.stages.Lowered:
        """JAX's `lower`. The arguments may hold `ShapeDtypeStruct`s."""
        _check_state(state)
        return self._program.trace(state, batch, extra)[0].lower()

    def explain(
        self, state: TrainState, batch: PyTree, extra: PyTree = None, *, gpus: int | None = None
    ) -> Explanation:
        """A table, to print, of the buckets and the collectives that XLA compiled them to.

        With `gpus`, the step is compiled for that many H100s, eight to a host, and `batch` is the
        global batch. That needs JAX's CUDA plugin and no GPU, and only shapes are read.
        """
        _check_state(state)
        program = self._program
        if gpus is not None:
            init, program = self._build(imagined_mesh(gpus))
            state, batch = outline_for(init, state, batch)
            extra = jax.eval_shape(lambda: extra)
        return explain(*program.trace(state, batch, extra), program.mesh)


def _check_state(state: Any) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(f"state is a {type(state).__name__}. Pass what init(params) returned.")


def make_train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    bucket_bytes: BucketBytes = "auto",
    compression: Compression = None,
    sparse: Sequence[str] = (),
    shard_optimizer: bool = False,
    skip_nonfinite: bool = False,
    donate: bool = True,
    global_batch: bool | None = None,
) -> tuple[Init, Step]:
    """Builds a step that gives, on all devices, what one device gives on the whole batch.

    Args:
        loss_fn: `loss_fn(params, batch)` or `loss_fn(params, batch, ctx)`, written for one device.
            It returns a scalar, one loss for each row, or an `Output`.
        optimizer: Any Optax transformation. It sees the global gradient.
        mesh: The devices to use, if not all of the job's.
        accumulate: The number of micro-batches that each device splits its rows into.
        bucket_bytes: The most bytes of gradient that share a collective, or "auto" to take sizes
            and algorithms from a cost model.
        compression: "bf16", "fp16" or `PowerSGD(rank)`, to send fewer bytes and lose exactness.
        sparse: Paths of embedding tables in the parameters, such as `["embed/embedding"]`. Their
            gradients travel as rows, and only rows with a gradient are updated.
        shard_optimizer: Whether each device keeps and updates only its share of the optimizer's
            state. The results are the same.
        skip_nonfinite: Whether a NaN or infinity in the loss, gradient or model state leaves the
            state as it was. `metrics["skipped"]` tells when.
        donate: Whether a step reuses the memory of the state that it is given.
        global_batch: For rows that see other rows, as in BatchNorm or in-batch negatives. True
            gives the one-device result. None lets each device see only its own rows, and warns.
            False does that in silence, and takes every scalar as the mean over a device's rows.

    Returns:
        `init(params, *, model_state=None, seed=0) -> TrainState` and
        `step(state, batch, extra=None) -> (state, metrics)`.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        >>> state, metrics = step(init(jnp.zeros(())), np.array([1.0, 2.0, 3.0, 4.0]))
        >>> float(state.params)
        -2.5
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(1e-3).")
    flags = {"skip_nonfinite": skip_nonfinite, "donate": donate}
    flags = {name: check_flag(name, value) for name, value in flags.items()}

    def build(mesh: Mesh) -> tuple[Init, Program]:
        options = make_options(
            mesh, accumulate, bucket_bytes, compression, sparse, shard_optimizer, global_batch
        )

        def specs(state: TrainState) -> tuple[PyTree, PyTree]:
            given = state_specs(optimizer, options, state)
            return given, (given, P())

        program = Program(
            functools.partial(_advance, loss_fn, optimizer, options, skip_nonfinite),
            mesh,
            options=vars(options) | flags,
            loss=lambda results: results[1]["loss"],
            specs=specs if is_split(options) else REPLICATED,
        )
        return functools.partial(first_state, optimizer, mesh, options), program

    init, program = build(data_mesh(mesh))
    return init, Step(program, build)


def _advance(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    options: Options,
    skip_nonfinite: bool,
    state: TrainState,
    batch: Batch,
    extra: PyTree,
    count: int | None,
) -> tuple[PyTree, Report]:
    """One step on one device."""
    check_fit(options, state, 1)
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    rest = Context(key, state.model_state, None, step=state.step, extra=extra), batch, count

    def objective(params: PyTree) -> tuple[jax.Array, PyTree]:
        exact = dataclasses.replace(options, compression=None, shard_optimizer=False)
        output, grads, *_ = global_gradients(loss_fn, exact, params, *rest)
        return output.loss, grads

    result = global_gradients(loss_fn, options, state.params, *rest, state.compression)
    output = result.output
    metrics = {"loss": output.loss, **output.metrics}
    accept, model_state = result.counts, output.model_state
    if skip_nonfinite:
        if "skipped" in metrics:
            raise ValueError("Output.metrics has the key 'skipped', which dpjax fills in.")
        # Reduced values are the same everywhere, so all devices decide alike.
        finite = is_finite(output, (result.grads, result.overwrites), state.model_state)
        accept, model_state = finite & accept, select(finite, model_state, state.model_state)
        metrics["skipped"] = ~finite
    state = updated(optimizer, state, result, objective, accept, options.shard_optimizer)
    state = dataclasses.replace(state, model_state=model_state, step=state.step + 1)
    return (state, metrics), result.report
