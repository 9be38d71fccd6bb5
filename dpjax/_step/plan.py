"""The planner: how each leaf is stored, reduced and updated.

This is the only module that reads `sparse`, `compression` and `shard_optimizer`. Every other stage,
and `init` and `explain`, follows the `LeafPlan`s. Plans are plain data, made from shapes alone, so
all processes make the same. Two things need the traced loss, which `init` has not seen: how a table
is looked up, and which gradients are computed in bfloat16. `with_lookups` and `with_bfloat16` add
those, and change nothing in how the state is stored.
"""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from dpjax._collectives import cost_model
from dpjax._collectives.cost_model import BucketBytes, BucketLimits
from dpjax._collectives.sparse_rows import dense_is_cheaper
from dpjax._core.checks import check_count, check_flag, check_global_batch
from dpjax._core.dtypes import accumulation_bytes
from dpjax._core.placement import REPLICATED, Placement, Sharded, shard_dim, should_shard
from dpjax._core.topology import Topology
from dpjax._core.trees import Path, PyTree, by_path, map_named
from dpjax._embeddings.tables import find_tables
from dpjax._execute.replicate import check_trainable
from dpjax._execute.xla_options import scheduling_is_on, starts_early
from dpjax._inspect.explain import LeafRecord
from dpjax._loss.traces import overwritten
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.bfloat16 import Bfloat16AllReduce, Bfloat16ReduceScatter
from dpjax._reducers.maximum import Max
from dpjax._reducers.powersgd import PowerSGD, PowerSGDReducer
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.sparse_rows import SparseAllReduce
from dpjax._reducers.types import Reducer
from dpjax._runtime.mesh import topology_of

Compression = Literal["bf16", "fp16"] | PowerSGD | None
_EXACT = AllReduce()
COMPRESSORS: dict[str, Reducer] = {
    "bf16": AllReduce(jnp.bfloat16),
    "fp16": AllReduce(jnp.float16),
}
_IN_BFLOAT16 = {_EXACT: Bfloat16AllReduce(), ReduceScatter(): Bfloat16ReduceScatter()}


class Update(enum.Enum):
    DENSE = "dense"
    ON_SHARDS = "on shards"
    """Each device updates its shard, and the shards are all-gathered."""
    LAZY = "lazy"
    """Only the rows that have a gradient."""
    OVERWRITE = "overwrite"
    """The reduced gradient is the next value. The optimizer sees a gradient of zero."""


class Order(enum.Enum):
    """Who decides when collectives run."""

    XLA = enum.auto()
    CHAIN = enum.auto()
    """Each bucket waits for the one before: the best that an XLA without early starts allows."""
    SCHEDULE = enum.auto()
    """`_schedule` does."""


@dataclass(frozen=True)
class LeafPlan:
    """Of a parameter, or of a leaf of the optimizer's state, for which only `placement` counts."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    placement: Placement = REPLICATED
    """Parameters are always replicated."""
    reducer: Reducer = _EXACT
    update: Update = Update.DENSE
    table: str | None = None
    """The user's name for it, if it is an embedding table."""

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclass(frozen=True)
class StepPlan:
    topology: Topology
    limits: BucketLimits
    accumulate: int
    global_batch: bool | None
    params: dict[Path, LeafPlan]
    opt_state: PyTree = None
    """A tree of `LeafPlan`s, or None if all of it is replicated."""
    order: Order = Order.XLA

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


@dataclass(frozen=True)
class Options:
    """As `make_train_step` takes them."""

    mesh: Mesh
    accumulate: int = 1
    bucket_bytes: BucketBytes = "auto"
    compression: Compression = None
    sparse: Sequence[str] = ()
    shard_optimizer: bool = False
    global_batch: bool | None = None

    def terms(self) -> dict[str, Any]:
        """What all processes must agree on before they compile."""
        topology = topology_of(self.mesh)
        switch = {"DPJAX_SCHEDULING": scheduling_is_on()} if topology.link.gpu else {}
        return vars(self) | {"mesh": topology} | switch

    def checked(self, has_state: bool = True) -> "Options":
        """Without `has_state`, there is no `TrainState` for a reducer to keep anything in."""
        names = (self.sparse,) if isinstance(self.sparse, str) else self.sparse
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"sparse={names!r} is not valid. Pass paths like ['embed/embedding'].")
        if type(_compressor(self.compression)).init is not Reducer.init and not has_state:
            raise ValueError(
                f"{self.compression} keeps state between steps, and value_and_grad has none. "
                'Use make_train_step, or compression="bf16".'
            )
        if check_flag("shard_optimizer", self.shard_optimizer) and names:
            raise ValueError(
                "shard_optimizer=True does not work with sparse: every device updates the touched "
                "rows of a table, so it needs all of their state. Leave out one of the two."
            )
        return replace(
            self,
            accumulate=check_count("accumulate", self.accumulate),
            bucket_bytes=cost_model.check_bucket_bytes(self.bucket_bytes),
            sparse=tuple(sorted(names)),
            shard_optimizer=bool(self.shard_optimizer) and self.mesh.size > 1,
            global_batch=check_global_batch(self.global_batch),
        )


def _compressor(compression: Compression) -> Reducer:
    if isinstance(compression, PowerSGD):
        return PowerSGDReducer(compression.rank)
    if compression not in (None, *COMPRESSORS):
        names = ", ".join(f'"{name}"' for name in COMPRESSORS)
        raise ValueError(
            f"compression={compression!r} is not valid. Pass None, {names} or dpjax.PowerSGD(rank)."
        )
    return COMPRESSORS[compression] if compression else _EXACT


def plan_step(
    options: Options, params: PyTree, optimizer: optax.GradientTransformation | None = None
) -> StepPlan:
    """Only the shapes and dtypes of `params` are read."""
    params = jax.eval_shape(lambda params: params, params)
    check_trainable(params)
    topology, compressor = topology_of(options.mesh), _compressor(options.compression)
    tables = find_tables(params, options.sparse)
    scales = overwritten(params) if options.global_batch is not False else []

    def is_sharded(x: Any) -> bool:
        return options.shard_optimizer and should_shard(x, topology.shards)

    def plan_parameter(path: Path, x: Any) -> LeafPlan:
        leaf = LeafPlan(path, x.shape, x.dtype)
        if path in scales:
            return replace(leaf, reducer=Max(), update=Update.OVERWRITE)
        if path in tables:  # Never compressed: rounding to zero would change which rows move.
            return replace(leaf, reducer=SparseAllReduce(), update=Update.LAZY, table=tables[path])
        reducer = compressor if compressor.accepts(leaf.like) else _EXACT
        if not is_sharded(x):
            return replace(leaf, reducer=reducer)
        reducer = ReduceScatter(reducer.wire) if isinstance(reducer, AllReduce) else reducer
        return replace(leaf, reducer=reducer, update=Update.ON_SHARDS)

    def plan_state(path: Path, x: Any) -> LeafPlan:
        placement = Sharded(shard_dim(x.shape, topology.shards)) if is_sharded(x) else REPLICATED
        return LeafPlan(path, x.shape, x.dtype, placement)

    leaves = {path: plan_parameter(path, x) for path, x in by_path(params).items()}
    nbytes = sum(map(accumulation_bytes, leaves.values()))
    opt_state = None
    if optimizer and options.shard_optimizer:
        opt_state = map_named(plan_state, jax.eval_shape(optimizer.init, params), "")
    limits = cost_model.bucket_limits(options.bucket_bytes, topology.link, nbytes)
    plan = StepPlan(topology, limits, options.accumulate, options.global_batch, leaves, opt_state)
    if not (topology.link.gpu and scheduling_is_on()):
        return plan
    return replace(plan, order=Order.SCHEDULE if starts_early() and plan.overlaps else Order.CHAIN)


def with_lookups(plan: StepPlan, lookups: Mapping[Path, int]) -> StepPlan:
    """`lookups` counts the rows that a micro-batch reads, in the tables that are only looked up."""
    leaves, parts = dict(plan.params), plan.topology.replicas * plan.accumulate
    for path in plan.tables:
        whole = replace(leaves[path], reducer=_EXACT)
        if path not in lookups:
            leaves[path] = replace(whole, update=Update.DENSE, table=None)
        elif dense_is_cheaper(whole.shape[0], parts * lookups[path]):
            leaves[path] = whole
    return replace(plan, params=leaves)


def with_bfloat16(plan: StepPlan, paths: Collection[Path]) -> StepPlan:
    """`paths` are the gradients that the model computes in bfloat16."""
    link, leaves = plan.topology.link, dict(plan.params)
    chosen = [path for path in paths if leaves[path].reducer in _IN_BFLOAT16]
    # It takes twice the collectives, which only a schedule hides, and which few bytes do not repay.
    saved = sum(accumulation_bytes(leaves[path]) for path in chosen) / 2
    if plan.order is Order.SCHEDULE and link.seconds(saved) > 2 * link.latency:
        leaves |= {p: replace(leaves[p], reducer=_IN_BFLOAT16[leaves[p].reducer]) for p in chosen}
    return replace(plan, params=leaves)


def uncompressed(plan: StepPlan) -> StepPlan:
    """For a line search, which needs whole and exact gradients in the middle of an update."""
    paths = plan.updated_by(Update.DENSE) + plan.updated_by(Update.ON_SHARDS)
    plain = {path: replace(plan.params[path], reducer=_EXACT) for path in paths}
    return replace(plan, params=plan.params | plain)


def reduces_inside_scan(plan: StepPlan, path: Path) -> bool:
    """Whether a gradient that a scan stacks is worth an all-reduce for each layer."""
    leaf = plan.params[path]
    large = accumulation_bytes(leaf) > plan.limits.layer * leaf.shape[0]
    return isinstance(leaf.reducer, AllReduce) and large


def leaf_records(plan: StepPlan) -> tuple[LeafRecord, ...]:
    """For `explain`."""
    return tuple(
        LeafRecord(path, x.like.size, x.reducer.algorithm(plan.topology.link), x.update.value)
        for path, x in plan.params.items()
    )
