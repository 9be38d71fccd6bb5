"""The step builder."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.cost_model import BucketBytes
from dpjax._core.cards import card_named
from dpjax._core.checks import check_flag
from dpjax._core.errors import CannotSplit
from dpjax._core.optimizers import unread_gradients, with_lasting_dtypes
from dpjax._core.per_row import carried_rows
from dpjax._core.state import TrainState
from dpjax._core.topology import GPUS_PER_HOST
from dpjax._core.trees import Path, PyTree, overlaid, without
from dpjax._data import positions
from dpjax._data.batch import Batch, note_trained, ticket_of, ticket_on_devices
from dpjax._execute.per_device import lowered
from dpjax._execute.replicate import placed_extra, refuse_donated
from dpjax._execute.spmd_function import Call, Report, SpmdFunction, signature
from dpjax._inspect.compiled import without_xlas_log
from dpjax._inspect.explain import Explanation, cluster_of, outline_for
from dpjax._inspect.imagined import imagined_mesh
from dpjax._loss.types import Context
from dpjax._reducers.types import States
from dpjax._runtime.compat import absent_cudnn, is_tracing
from dpjax._runtime.mesh import data_mesh, topology_of
from dpjax._runtime.preemption import preemption
from dpjax._step import replicas
from dpjax._step.candidates import Built, without_shardings
from dpjax._step.fit import Fitter
from dpjax._step.gradients import (
    Differentiate,
    Gradients,
    Inputs,
    in_order,
    split_gradients,
    whole_gradients,
)
from dpjax._step.init import Init
from dpjax._step.layout import (
    check_trained_leaves,
    checked_specs,
    own_reducer_states,
    stored_opt_state,
    stored_reducer_states,
    whole_opt_state,
)
from dpjax._step.options import Compression, Options
from dpjax._step.plan import (
    StepPlan,
    freezing,
    on_whole_arrays,
    plan_step,
    uncompressed,
)
from dpjax._step.update.apply import for_optimizer, is_finite, select, update, with_zeros


class Step:
    """The compiled step that `make_train_step` returns.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        >>> state, batch = init(0.0), dpjax.shard(np.ones(8))
        >>> table = step.explain(state, batch)
        >>> memory = step.lower(state, batch).compile().memory_analysis()
        >>> state, metrics = jax.jit(step, compiler_options=step.compiler_options)(state, batch)
    """

    def __init__(self, fitter: Fitter, build: Callable[[Mesh], Fitter]) -> None:
        self._fitter, self._build, self._calls = fitter, build, 0
        self._options_read: dict[str, Any] | None = None

    @property
    def _function(self) -> SpmdFunction:
        return self._fitter.latest

    def __call__(
        self, state: TrainState, batch: PyTree, extra: PyTree = None
    ) -> tuple[TrainState, dict[str, Any]]:
        """Starts one step and returns at once. `batch` is a `Batch`, or this process's rows.

        `extra` reaches the loss as `ctx.extra`. It has no rows and must be the same on every
        process. It is neither differentiated nor donated.
        """
        _check_state(state)
        function, mesh = self._function, self._function.mesh
        if extra is not None:
            extra = placed_extra(mesh, extra)
        if is_tracing():
            state = _as_given(state)
            function, state, batch = self._fitter.for_shapes(state, batch, extra, may_move=False)
            if mesh.is_multi_process:
                replicas.check_in_program(state, function.specs(state)[0], mesh)
            results, _ = function(state, batch, extra)
            if self._options_read not in (None, function.compiler_options):
                raise ValueError(
                    "this step offloads to the host, has a ragged all-to-all or shards its "
                    "parameters to fit, and the compiler_options that were read before it was "
                    "traced are not safe for that. "
                    "Call step.lower(state, batch) before you read step.compiler_options."
                )
            return results
        # Before JAX sees it: 0.10 may crash on a deleted array. One leaf tells, at no cost.
        if getattr(state.key, "is_deleted", bool)():
            refuse_donated(state)
        preemption.point(state, batch)
        self._calls += 1
        if mesh.is_multi_process:
            replicas.check_when_due(state, self._calls)
        _check_position(state, batch)
        if state.origin.is_just_restored and function.sizes is not None:
            for types, used in state.origin.row_counts.items():
                function.sizes.setdefault(types, set()).update(used)
        donated = state if extra is None else _apart_from(extra, state)
        function, donated, placed = self._fitter.for_call(donated, batch, extra)
        (new, metrics), _ = function(donated, placed, extra)
        note_trained(batch)
        origin = dataclasses.replace(state.origin, layout=donated.origin.layout)
        return dataclasses.replace(new, origin=origin.after_step(function.sizes)), metrics

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The XLA options that keep the buckets apart.

        Pass them to a `jax.jit` of your own around the step.
        """
        self._options_read = self._function.compiler_options
        return dict(self._options_read)

    def lower(self, state: TrainState, batch: PyTree, extra: PyTree = None) -> jax.stages.Lowered:
        """Lowers the step, as `jax.jit(...).lower` does.

        The arguments may hold `ShapeDtypeStruct`s. The program is the one chosen to fit `memory`.
        """
        _check_state(state)
        function, state, batch = self._fitter.for_shapes(_as_given(state), batch, extra, True)
        return lowered(function.trace(state, batch, extra)[0])

    def explain(
        self,
        state: TrainState,
        batch: PyTree,
        extra: PyTree = None,
        *,
        gpus: int | None = None,
        card: str = "H100",
        gpus_per_host: int = GPUS_PER_HOST,
        bandwidth: float | None = None,
    ) -> Explanation:
        """Whether the step fits, and where its memory and its time go. Print the result.

        The times are modelled, and only for GPUs. Tables of the plan, its buckets and the compiled
        collectives follow.

        Args:
            state: The state, or its shapes.
            batch: A batch. With `gpus` it is the global batch, and only its shapes are read.
            extra: What the step would get as `extra`.
            gpus: The number of GPUs to compile for, in place of the step's own devices. That
                needs JAX's CUDA plugin, and no GPU.
            card: The GPU to model: "H100", "A100", "B200", or "RTX PRO 6000", which has no NVLink.
            gpus_per_host: How many of `gpus` are in each host.
            bandwidth: The bytes a second that one host's GPUs share on the way to other hosts, by
                default 50e9 for each GPU. On a single host it is what each GPU can send, in place
                of NVIDIA's measurements for `card`.
        """
        _check_state(state)
        fitter, model, kernels = self._fitter, card_named(card), contextlib.ExitStack()
        if gpus is None and gpus_per_host != GPUS_PER_HOST:
            raise ValueError("gpus_per_host is for GPUs that are not there. Pass gpus= too.")
        with kernels:
            if gpus is not None:
                fitter = self._build(imagined_mesh(gpus, model, gpus_per_host))
                kernels.enter_context(absent_cudnn(model.compute_capability))
                state, batch = outline_for(fitter.init, state, batch)
                extra = jax.eval_shape(lambda: extra)
            cluster = cluster_of(topology_of(fitter.options.mesh).link, model, bandwidth)
            kernels.enter_context(without_xlas_log())
            return fitter.explain(_as_given(state), batch, extra, cluster)


def _check_position(state: TrainState, batch: PyTree) -> None:
    """Raises if a resume or a look at the data has made the batch jump from the state's position.

    Reading that position waits for the devices, so this reads it only where in doubt.
    """
    if (ticket := ticket_of(batch)) is None or state.position is None:
        return
    loop, is_resumed = ticket.loop, state.origin.is_just_restored
    if is_resumed or (loop.start.follows_next and not loop.trained):
        stood = positions.read_record(state.position).latest
        positions.check_jump(positions.Jump(stood, loop.start, ticket.before), is_resumed)


def _with_position(mesh: Mesh, results: PyTree, old: TrainState, batch: Batch) -> PyTree:
    if old.position is None or (ticket := ticket_on_devices(batch, mesh)) is None:
        return results
    position = positions.advanced(old.position, ticket, old.step)
    return dataclasses.replace(results[0], position=position), results[1]


def _apart_from(extra: PyTree, state: TrainState) -> TrainState:
    """`state`, with copies of the arrays that `extra` holds too, so that `extra` survives donation.

    A teacher may start as `state.params`, for instance.
    """
    shared = set(map(id, jax.tree.leaves(extra)))
    if shared.isdisjoint(map(id, jax.tree.leaves(state))):
        return state
    return jax.tree.map(lambda x: x.copy() if id(x) in shared else x, state)


def _as_given(state: TrainState) -> TrainState:
    """The state to trace with. Its shapes may be from another step's `init`, for other devices."""
    state = dataclasses.replace(state, origin=state.origin.settled())
    is_shape = isinstance(state.step, jax.ShapeDtypeStruct)
    return without_shardings(state) if is_shape else state


def _check_state(state: Any) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(f"state is a {type(state).__name__}. Pass what init(params) returned.")


def make_train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    mesh: Mesh | None = None,
    memory: float | str | None = None,
    accumulate: int | None = None,
    bucket_bytes: BucketBytes = "auto",
    compression: Compression = None,
    sparse: Sequence[str] = (),
    shard_optimizer: bool | None = None,
    shard_params: bool | int | None = None,
    recompute: Literal["elementwise", "wide", "all"] | bool | None = None,
    tile_bytes: int | str | None = None,
    skip_nonfinite: bool = False,
    donate: bool = True,
    global_batch: bool = True,
    trainable: Any = None,
    norms: bool = False,
) -> tuple[Init, Step]:
    """Builds a step that gives, on all devices, what one device gives on the whole batch.

    Args:
        loss_fn: `loss_fn(params, batch)` or `loss_fn(params, batch, ctx)`, written for one device.
            It returns a scalar, one loss for each row, a pair of that and a dict of metrics, or an
            `Output`.
        optimizer: Any Optax transformation. It sees the global gradient.
        mesh: The devices to use, if not all of the job's.
        memory: The most that the step may use on a device: bytes, or text such as "40GiB". By
            default it is what JAX may use of the GPU, and there is no limit on the CPU or with
            `math.inf`. To fit it, dpjax chooses those of `accumulate`, `shard_optimizer`,
            `shard_params`, `recompute` and `tile_bytes` that are None. A step that fits as it is
            written uses none of them.
        accumulate: Gradient accumulation: the number of micro-batches on each device.
        bucket_bytes: The most bytes of gradient that share a collective, or "auto" to take sizes
            and algorithms from a cost model.
        compression: "bf16", "fp16" or `PowerSGD(rank)`, to send fewer bytes and lose exactness.
        sparse: Paths of embedding tables in the parameters, such as `["embed/embedding"]`. Their
            gradients are all-gathered as rows, and only rows with a gradient are updated.
        shard_optimizer: Whether each device keeps and updates only a shard of the optimizer's
            state, as in ZeRO-1. The results are the same.
        shard_params: Whether each device also stores only a shard of the parameters and their
            gradients, as in FSDP or ZeRO-3. A number shards within groups of that many devices,
            and replicates across the groups. The results are the same.
        recompute: What the backward pass computes again, so that the forward pass need not keep
            it: "elementwise" keeps all products, "wide" keeps only those that do not widen their
            input, and "all" keeps only each layer's input. False computes nothing again.
        tile_bytes: The size above which logits, scores of attention and the like are computed in
            tiles of that size, or False for no tiles.
        skip_nonfinite: Whether a NaN or infinity in the loss, gradient or model state leaves the
            state as it was. `metrics["skipped"]` tells when.
        donate: Whether a step reuses the memory of the state that it is given.
        global_batch: Whether the loss sees the whole batch, as on one device. False is the one
            inexact mode: each device's and micro-batch's rows are a batch of their own, as for
            per-device BatchNorm, and every scalar counts as the mean over those rows.
        trainable: The parameters to train, if not all: paths such as `["head", "*/lora_*"]`, or a
            pytree prefix of booleans. The others are frozen. They may have any dtype, and the
            optimizer sees None in their place.
        norms: Whether the metrics get `grad_norm`, `update_norm` and `param_norm`: the global
            norms of the gradient, the optimizer's updates and the new trained parameters.

    Returns:
        `init(params, *, model_state=None, seed=0) -> TrainState` and
        `step(state, batch, extra=None) -> (state, metrics)`. `params` and `model_state` may be
        functions of no arguments that return them, so that each device makes only its shards.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        >>> state, metrics = step(init(jnp.zeros(())), np.array([1.0, 2.0, 3.0, 4.0]))
        >>> float(state.params)
        -2.5
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(1e-3).")
    optimizer = with_lasting_dtypes(optimizer)
    flags = {"skip_nonfinite": skip_nonfinite, "donate": donate, "norms": norms}
    flags = {name: check_flag(name, value) for name, value in flags.items()}

    def fitter_for(mesh: Mesh) -> Fitter:
        given = accumulate, bucket_bytes, compression, sparse, global_batch
        options = Options(
            mesh, *given, shard_optimizer, shard_params, recompute, tile_bytes, memory
        )
        options = options.training(trainable, loss_fn).checked()
        return Fitter(options, optimizer, flags["donate"], build)

    def build(options: Options) -> Built:
        plans: dict[Any, StepPlan] = {}

        def plan_for(params: PyTree) -> StepPlan:
            if (key := signature(params)) not in plans:
                plans[key] = plan_step(options, params, optimizer, flags["donate"])
            return plans[key]

        def specs(state: TrainState) -> tuple[PyTree, PyTree]:
            check_trained_leaves(plan_for(state.params), state, optimizer)
            given = checked_specs(plan_for(state.params), state)
            return given, (given, P())

        def run(differentiate: Differentiate, plan: StepPlan, call: Call) -> tuple[PyTree, Report]:
            state, whole = call.state, call.shapes
            key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
            ctx = Context(key, state.model_state, None, step=state.step, extra=call.extra)
            inputs = Inputs(ctx, call.batch, call.real_rows, carried_rows(whole.model_state))
            trained = without(whole.params, plan.frozen)
            unread = set() if norms else unread_gradients(optimizer, trained, whole.opt_state)
            gradients = functools.partial(differentiate, loss_fn)
            return _step(gradients, optimizer, plan, unread, skip_nonfinite, norms, state, inputs)

        def on_each_device(call: Call) -> tuple[PyTree, Report]:
            plan = plan_for(call.shapes.params)
            return in_order(plan, lambda plan: run(split_gradients, plan, call))

        def under_plain_jit(call: Call, why: CannotSplit) -> tuple[PyTree, Report]:
            plan, state = plan_for(call.shapes.params), call.state
            whole = {"opt_state": whole_opt_state(state.opt_state), "compression": None}
            call = call._replace(state=dataclasses.replace(state, **whole))
            differentiate = functools.partial(whole_gradients, why, options.needing_split())
            (new, metrics), report = run(differentiate, on_whole_arrays(plan), call)
            opt_state = stored_opt_state(plan, new.opt_state)
            new = dataclasses.replace(new, opt_state=opt_state, compression=state.compression)
            return (new, metrics), report

        function = SpmdFunction(
            on_each_device,
            under_plain_jit,
            options.mesh,
            options=options.terms() | flags,
            loss=lambda results: results[1]["loss"],
            specs=specs,
            xla_options=options.compiler_options,
            finish=functools.partial(_with_position, options.mesh),
        )
        return Built(plan_for, function)

    fitter = fitter_for(data_mesh(mesh))
    return fitter.init, Step(fitter, fitter_for)


def _step(
    differentiate: Callable[[StepPlan, PyTree, Inputs, States], Gradients],
    optimizer: optax.GradientTransformation,
    plan: StepPlan,
    unread: set[Path],
    skip_nonfinite: bool,
    norms: bool,
    state: TrainState,
    inputs: Inputs,
) -> tuple[PyTree, Report]:
    """One step, as each device runs it, or on global arrays under plain `jit`."""
    moving = dataclasses.replace(state, params=without(state.params, plan.frozen))
    states = own_reducer_states(state)
    gradients = differentiate(freezing(plan, unread), state.params, inputs, states)
    gradients = with_zeros(gradients, plan, moving) if unread else gradients

    def line_search(trained: PyTree) -> tuple[jax.Array, PyTree]:
        params = overlaid(plan.gatherer.whole(state.params), trained)
        found = differentiate(uncompressed(gradients.plan), params, inputs, {})
        return found.output.loss, for_optimizer(found, trained)

    output, added = gradients.output, {}
    accept, model_state = gradients.has_weight, output.model_state
    if skip_nonfinite:
        # Reduced values are the same everywhere, so all devices decide alike.
        finite = is_finite(gradients, state.model_state)
        accept, model_state = finite & accept, select(finite, model_state, state.model_state)
        added["skipped"] = ~finite
    trained, opt_state, sizes = update(optimizer, moving, gradients, line_search, accept, norms)
    for name in sorted((added | sizes).keys() & output.metrics.keys()):
        raise ValueError(f"Output.metrics has the key {name!r}, which dpjax fills in. Rename it.")
    metrics = {"loss": output.loss, **output.metrics, **added, **sizes}
    params = overlaid(state.params, trained)
    reducers = select(accept, stored_reducer_states(state, gradients.states), state.compression)
    new = {"params": params, "opt_state": opt_state, "model_state": model_state}
    state = dataclasses.replace(state, step=state.step + 1, compression=reducers, **new)
    return (state, metrics), gradients.report
