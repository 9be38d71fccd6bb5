"""The planner: how each leaf is stored, reduced and updated.

Beside `options.py`, only this module reads `trainable`, `sparse`, `compression`, `shard_optimizer`
and `shard_params`. Every other stage, and `init` and `explain`, follows the `LeafPlan`s. Plans are
plain data, made from shapes alone, so all processes make the same. Two things need the traced loss,
which `init` has not seen: how a table is looked up, and which gradients are computed in bfloat16.
`with_lookups` and `with_bfloat16` add those, and change nothing in how the state is stored.
"""

import enum
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax

from dpjax._collectives import cost_model
from dpjax._collectives.cost_model import BucketLimits
from dpjax._collectives.sparse_rows import dense_is_cheaper
from dpjax._core.dtypes import accumulation_bytes, is_key
from dpjax._core.filters import chosen
from dpjax._core.placement import (
    FLATTENED,
    REPLICATED,
    ShardingRule,
    Split,
    Stored,
    axis_of,
    smallest_sharded,
)
from dpjax._core.topology import Topology
from dpjax._core.trees import Path, PyTree, by_path, listing, map_named, without
from dpjax._embeddings.tables import find_tables
from dpjax._execute.replicate import check_trainable
from dpjax._execute.xla_options import scheduling_is_on, starts_early
from dpjax._inspect.explain import LeafRecord
from dpjax._loss.traces import overwritten
from dpjax._partition.shards.gatherer import Gatherer
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.at_use import ReducedAtUse, scatter
from dpjax._reducers.bfloat16 import Bfloat16AllReduce, Bfloat16ReduceScatter
from dpjax._reducers.maximum import Max
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.sparse_rows import SparseAllReduce
from dpjax._reducers.types import Reducer
from dpjax._runtime.mesh import memory_of, topology_of
from dpjax._step.options import Choice, Options

_EXACT = AllReduce()
_USABLE = 0.9
"""The share of a device's memory that a step plans to use. The rest is for the next batches."""
_IN_BFLOAT16 = {_EXACT: Bfloat16AllReduce(), ReduceScatter(): Bfloat16ReduceScatter()}


class Update(enum.Enum):
    DENSE = "dense"
    ON_SHARDS = "on shards"
    """Each device updates its shard. Those of a replicated parameter are then all-gathered."""
    LAZY = "lazy"
    """Only the rows that have a gradient are updated."""
    OVERWRITE = "overwrite"
    """The reduced gradient is the next value. The optimizer sees a gradient of zero."""


class Order(enum.Enum):
    """Who decides when collectives run."""

    XLA = enum.auto()
    CHAIN = enum.auto()
    """Each bucket waits for the one before: the best that an XLA without early starts allows."""
    SCHEDULE = enum.auto()
    """`_schedule` places each collective."""
    ROUNDS = enum.auto()
    """XLA pipelines the gathers of scanned layers, and `_schedule` orders their gradients."""


@dataclass(frozen=True)
class LeafPlan:
    """How one leaf is stored, reduced and updated.

    For a frozen parameter or a leaf of the optimizer's state, only `placement` counts.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    placement: Stored = REPLICATED
    reducer: Reducer = _EXACT
    update: Update = Update.DENSE
    table: str | None = None
    """The user's name for it, if it is an embedding table."""

    @property
    def dim(self) -> int | None:
        """The axis that it is sharded along, if any."""
        return axis_of(self.placement)

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclass(frozen=True)
class StepPlan:
    topology: Topology
    limits: BucketLimits
    accumulate: int
    global_batch: bool
    params: dict[Path, LeafPlan]
    """The plans of the trained parameters."""
    frozen: dict[Path, LeafPlan]
    """The plans of the frozen parameters. The loss reads them, and no later stage sees them."""
    opt_state: PyTree = None
    """A tree of `LeafPlan`s, or None if all of it is replicated."""
    sharding: ShardingRule | None = None
    shards_params: bool = False
    gatherer: Gatherer = field(default_factory=Gatherer)
    order: Order = Order.XLA
    room: int = 0
    """The bytes that a device has left beside the state, if the step may hold its weights across
    micro-batches. It is 0 otherwise."""
    holds_weights: bool = False
    choice: Choice = field(default_factory=Choice)

    @property
    def tables(self) -> dict[Path, str]:
        return {path: leaf.table for path, leaf in self.params.items() if leaf.table is not None}

    @property
    def overlaps(self) -> bool:
        """Whether there is more than one bucket's worth, so that some can start early."""
        nbytes = sum(map(accumulation_bytes, self.params.values()))
        return self.topology.replicas > 1 and nbytes > self.limits.last

    def updated_by(self, update: Update) -> list[Path]:
        return [path for path, leaf in self.params.items() if leaf.update is update]


def plan_step(
    options: Options,
    params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    donate: bool = True,
) -> StepPlan:
    """Plans each leaf's placement, reducer and update.

    Only the shapes and dtypes of `params` are read.
    """
    params = jax.eval_shape(lambda params: params, params)
    frozen = _frozen(options, params)
    trained = without(params, frozen)
    check_trainable(trained)
    topology = topology_of(options.mesh, options.shard_params)
    compressor = options.compressor
    tables = {p: name for p, name in find_tables(params, options.sparse).items() if p not in frozen}
    scales = overwritten(params) if options.global_batch else []

    rule = _sharding_rule(options, topology.shards, by_path(params), tables)

    def plan_parameter(path: Path, x: Any) -> LeafPlan:
        leaf = LeafPlan(path, x.shape, x.dtype)
        if path in scales:
            return replace(leaf, reducer=Max(), update=Update.OVERWRITE)
        placement = rule(x) if rule else REPLICATED
        if path in tables:  # Never compressed: rounding to zero would change which rows move.
            lazy: Any = {"reducer": SparseAllReduce(), "update": Update.LAZY, "table": tables[path]}
            return replace(leaf, placement=placement, **lazy)
        reducer = compressor if compressor.accepts(leaf.like) else _EXACT
        if placement == REPLICATED:
            return replace(leaf, reducer=reducer)
        # JAX cannot shard an array unevenly. Such a parameter stays whole, and its state does not.
        if options.shard_params and isinstance(placement, Split):
            leaf, reducer = (
                replace(leaf, placement=placement),
                ReducedAtUse(placement.axis, reducer.wire),
            )
        reducer = ReduceScatter(reducer.wire) if isinstance(reducer, AllReduce) else reducer
        return replace(leaf, reducer=reducer, update=Update.ON_SHARDS)

    def plan_frozen(path: Path, x: Any) -> LeafPlan:
        # Whatever its dtype, it is cut as a float would be.
        placement = rule(x.update(dtype=float)) if rule and options.shard_params else REPLICATED
        is_cut = placement != FLATTENED and not is_key(x)
        return LeafPlan(path, x.shape, x.dtype, placement if is_cut else REPLICATED)

    leaves = {path: plan_parameter(path, x) for path, x in by_path(trained).items()}
    fixed = {path: plan_frozen(path, x) for path, x in by_path(params).items() if path in frozen}
    nbytes = sum(map(accumulation_bytes, leaves.values()))
    limits = cost_model.bucket_limits(options.bucket_bytes, topology.link, nbytes)
    settings = topology, limits, options.accumulate, options.global_batch
    plan = StepPlan(*settings, leaves, fixed, choice=options.choice)
    if optimizer and rule:
        state = jax.eval_shape(optimizer.init, trained)
        state = map_named(lambda path, x: LeafPlan(path, x.shape, x.dtype, rule(x)), state, "")
        sums = functools.partial(
            scatter, topology, compressor.wire if options.shard_params else None
        )
        dims = tuple((leaves.get(path) or fixed[path]).dim for path in by_path(params))
        gatherer = Gatherer(dims, topology.shards, sums)
        plan = replace(
            plan,
            opt_state=state,
            sharding=rule,
            gatherer=gatherer,
            shards_params=bool(options.shard_params),
        )
    if options.accumulate > 1 and (memory := options.memory or memory_of(options.mesh)):
        states = (1 if donate else 2) * sum(state_bytes(plan, optimizer, params))
        plan = replace(plan, room=max(0, int(_USABLE * memory) - states))
    if not options.shard_params:
        return _with_buckets_ordered(plan)
    return replace(plan, order=Order.ROUNDS if topology.link.gpu and starts_early() else Order.XLA)


def _with_buckets_ordered(plan: StepPlan) -> StepPlan:
    if not (plan.topology.link.gpu and scheduling_is_on()):
        return plan
    return replace(plan, order=Order.SCHEDULE if starts_early() and plan.overlaps else Order.CHAIN)


def state_bytes(plan: StepPlan, optimizer: Any, params: PyTree) -> tuple[int, int]:
    """What one device stores of the parameters, and of the optimizer's state."""
    trained = without(params, plan.frozen)
    state = plan.opt_state or (jax.eval_shape(optimizer.init, trained) if optimizer else None)
    return _stored_bytes(plan, (plan.params, plan.frozen)), _stored_bytes(plan, state)


def gradient_bytes(plan: StepPlan) -> int:
    """What one device holds of a whole step's dense gradients."""
    return _stored_bytes(plan, [leaf for leaf in plan.params.values() if leaf.table is None])


def unsharded_bytes(plan: StepPlan, weights: int, moments: int) -> int:
    """About what all shards hold, if a device has these bytes of weights and of optimizer state."""
    shards = plan.topology.shards
    whole_weights = weights * (shards if plan.shards_params else 1)
    return whole_weights + moments * (shards if plan.sharding else 1)


def _stored_bytes(plan: StepPlan, tree: PyTree) -> int:
    def stored(x: Any) -> int:
        is_whole = getattr(x, "placement", REPLICATED) == REPLICATED
        return math.prod(x.shape) * x.dtype.itemsize // (1 if is_whole else plan.topology.shards)

    return sum(map(stored, jax.tree.leaves(tree)))


def holding_weights(plan: StepPlan) -> StepPlan | None:
    """The plan that casts and gathers weights once for all micro-batches, if that might fit."""
    dense = (leaf for leaf in plan.params.values() if leaf.table is None)
    if sum(map(accumulation_bytes, dense)) >= plan.room:
        return None
    return _with_buckets_ordered(replace(plan, holds_weights=True, order=Order.XLA))


def reduced_once(plan: StepPlan, whole: Collection[Path]) -> StepPlan:
    """The plan, with buckets for the sharded parameters that are held `whole`."""
    leaves = {
        path: replace(leaf, reducer=ReduceScatter(leaf.reducer.wire))
        for path, leaf in plan.params.items()
        if path in whole and isinstance(leaf.reducer, ReducedAtUse)
    }
    return replace(plan, params=plan.params | leaves)


def _frozen(options: Options, params: PyTree) -> set[Path]:
    named = paths = set(by_path(params))
    if options.trainable is not None:
        named = chosen(params, options.trainable, "trainable", options.frozen)
    trained = named - set(options.frozen)
    if paths and not trained:
        raise ValueError("trainable chooses none of the parameters. Name at least one to train.")
    return paths - trained


def _sharding_rule(
    options: Options, shards: int, params: Mapping[Path, Any], tables: Collection[Path]
) -> ShardingRule | None:
    shapes = {params[path].shape for path in tables}
    others = frozenset(x.shape for x in params.values()) - shapes
    rule = ShardingRule(shards, shards, frozenset(shape[0] for shape in shapes), others)
    if options.shard_params:
        smallest = smallest_sharded([x.size for x in params.values()], shards)
        return replace(rule, smallest=smallest)
    return rule if options.shard_optimizer else None


def freezing(plan: StepPlan, unread: Collection[Path]) -> StepPlan:
    """The plan for the backward pass, without the gradients that the optimizer would not read.

    Those parameters become frozen, unless their reducer keeps state or none would be left to train.
    """
    plain = plan.updated_by(Update.DENSE) + plan.updated_by(Update.ON_SHARDS)
    leaves = {path: plan.params[path] for path in plain if path in unread}
    spared = {path: x for path, x in leaves.items() if type(x.reducer).init is Reducer.init}
    trained = {path: leaf for path, leaf in plan.params.items() if path not in spared}
    return replace(plan, params=trained, frozen=plan.frozen | spared) if trained else plan


def with_lookups(plan: StepPlan, lookups: Mapping[Path, int]) -> StepPlan:
    """The plan, with each table's reducer and update chosen by how the loss reads it.

    `lookups` counts the rows that a micro-batch reads, in the tables that are only looked up.
    """
    leaves, parts = dict(plan.params), plan.topology.replicas * plan.accumulate
    for path in plan.tables:
        dim = leaves[path].dim
        whole = replace(leaves[path], reducer=_EXACT if dim is None else ReducedAtUse(dim))
        if path not in lookups:
            leaves[path] = replace(whole, update=Update.DENSE, table=None)
        elif dense_is_cheaper(whole.shape[0], parts * lookups[path]):
            leaves[path] = whole
    return replace(plan, params=leaves)


def with_bfloat16(plan: StepPlan, paths: Collection[Path]) -> StepPlan:
    """The plan, with bfloat16 reducers for `paths` where that pays.

    `paths` are the gradients that the model computes in bfloat16.
    """
    link, leaves = plan.topology.link, dict(plan.params)
    narrow = [path for path in paths if leaves[path].reducer in _IN_BFLOAT16]
    # It takes twice the collectives, which only a schedule hides, and which few bytes do not repay.
    saved = sum(accumulation_bytes(leaves[path]) for path in narrow) / 2
    if plan.order is Order.SCHEDULE and link.seconds(saved) > 2 * link.latency:
        leaves |= {p: replace(leaves[p], reducer=_IN_BFLOAT16[leaves[p].reducer]) for p in narrow}
    return replace(plan, params=leaves)


def uncompressed(plan: StepPlan) -> StepPlan:
    """The plan for a line search, which needs whole, exact gradients in the middle of an update."""
    paths = plan.updated_by(Update.DENSE) + plan.updated_by(Update.ON_SHARDS)
    plain = {p: replace(plan.params[p], placement=REPLICATED, reducer=_EXACT) for p in paths}
    return replace(plan, params=plan.params | plain, gatherer=Gatherer(), holds_weights=False)


def on_whole_arrays(plan: StepPlan) -> StepPlan:
    """The plan for plain `jit`, which sees global arrays and leaves their shards to XLA."""
    return replace(plan, opt_state=None, sharding=None, gatherer=Gatherer(), order=Order.XLA)


def reduces_inside_scan(plan: StepPlan, path: Path) -> bool:
    """Whether a gradient that a scan stacks is worth a collective for each layer."""
    leaf = plan.params[path]
    large = accumulation_bytes(leaf) > plan.limits.layer * leaf.shape[0]
    if isinstance(leaf.reducer, ReduceScatter) and plan.sharding:
        # Each layer's shards must be those of the stack.
        dim, layer = axis_of(plan.sharding(leaf.like)), leaf.like.update(shape=leaf.shape[1:])
        return large and bool(dim) and plan.sharding(layer) == Split((dim or 0) - 1)
    return isinstance(leaf.reducer, AllReduce) and large


def leaf_records(plan: StepPlan) -> tuple[LeafRecord, ...]:
    """Each parameter's size, reduction and update, for `explain`."""
    trained = [
        LeafRecord(path, x.like.size, x.reducer.algorithm(plan.topology.link), x.update.value)
        for path, x in plan.params.items()
    ]
    return *trained, *(LeafRecord(p, x.like.size, "none", "frozen") for p, x in plan.frozen.items())


def storage_notes(plan: StepPlan) -> tuple[str, ...]:
    """The note in `explain` on how much of a sharded model each device stores."""
    if not plan.gatherer.is_needed:
        return ()
    shards, leaves = plan.topology.shards, (plan.params | plan.frozen).values()
    share = sum(x.like.size for x in leaves if x.dim is not None) / sum(x.like.size for x in leaves)
    return (
        f"Each device stores 1/{shards} of {share:.1%} of the parameters, and all of the rest.",
    )


def sharding_warnings(plan: StepPlan) -> list[str]:
    """A warning if large parameters stay whole only because no axis divides evenly."""
    rule, leaves = plan.sharding, (plan.params | plan.frozen).values()
    if rule is None:
        return []
    wanted = [x for x in leaves if x.table or (plan.shards_params and x.like.size >= rule.smallest)]
    whole = sorted((x for x in wanted if x.dim is None), key=lambda x: -x.like.size)
    size = sum(x.like.size for x in whole)
    if size < max(1 << 20, 0.01 * sum(x.like.size for x in leaves) / rule.shards):
        return []
    lines = listing((f"params{x.path}: {list(x.shape)}" for x in whole), 4)
    return [
        f"every device stores all of these parameters, because JAX cannot cut them into "
        f"{rule.shards} equal shards:{lines}Make one axis a multiple of {rule.shards} (of a sparse "
        "table, the first), or shard within groups whose size divides one."
    ]
