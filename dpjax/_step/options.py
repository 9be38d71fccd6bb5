"""The options of a step: checking them, and listing what dpjax may choose where they are unset."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpjax._collectives import cost_model
from dpjax._collectives.cost_model import BucketBytes
from dpjax._core.checks import MOST_MICRO_BATCHES, check_count, check_flag, check_global_batch
from dpjax._core.filters import frozen_by
from dpjax._core.sizes import as_keyword, check_bytes
from dpjax._core.trees import Path
from dpjax._execute.xla_options import compiler_options, scheduling_is_on
from dpjax._memory.recompute import LEVELS
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.powersgd import PowerSGD, PowerSGDReducer
from dpjax._reducers.types import Reducer
from dpjax._runtime.mesh import memory_of, topology_of

Compression = Literal["bf16", "fp16"] | PowerSGD | None
COMPRESSORS: dict[str, Reducer] = {
    "bf16": AllReduce(jnp.bfloat16),
    "fp16": AllReduce(jnp.float16),
}
_USABLE = 0.97
"""The share of JAX's memory that a step may take. The rest is for the next batches and for NCCL."""

_NEEDING_SPLIT = "accumulate", "bucket_bytes", "compression", "sparse"
_CHOSEN = "accumulate", "shard_optimizer", "shard_params", "recompute", "tile_bytes"

StateLayout = tuple[bool, int]
"""`shard_optimizer`, and the number of devices that share the parameters, or False."""


class Choice(NamedTuple):
    """The options that dpjax may choose to fit a device's memory. The default is "as written"."""

    layout: StateLayout = (False, False)
    accumulate: int = 1
    recompute: str | bool = False
    tile_bytes: int = False


@dataclass(frozen=True)
class Options:
    """The options of a step, as `make_train_step` takes them. None leaves one to dpjax."""

    mesh: Mesh
    accumulate: Any = 1
    bucket_bytes: BucketBytes = "auto"
    compression: Compression = None
    sparse: Sequence[str] = ()
    global_batch: bool = True
    shard_optimizer: Any = False
    shard_params: Any = False
    """Once checked, the number of devices in a group, or False."""
    recompute: Any = False
    tile_bytes: Any = False
    memory: Any = math.inf
    """Once checked, the bytes that the step may use on a device, or 0 if it has no limit."""
    trainable: Any = None
    frozen: Collection[Path] = ()
    """What the loss function itself says is not trained."""
    unset: frozenset[str] = frozenset()
    """Once checked, the options that were None. They have the values of the step as written."""

    @property
    def compressor(self) -> Reducer:
        return _compressor(self.compression)

    @property
    def choice(self) -> Choice:
        layout = self.shard_optimizer, self.shard_params
        return Choice(layout, self.accumulate, self.recompute, self.tile_bytes)

    def choosing(self, choice: Choice) -> "Options":
        return replace(
            self,
            shard_optimizer=choice.layout[0],
            shard_params=choice.layout[1],
            accumulate=choice.accumulate,
            recompute=choice.recompute,
            tile_bytes=choice.tile_bytes,
        )

    def keywords(self) -> dict[str, Any]:
        """The choice as a user would pass it to `make_train_step`."""
        return {
            "shard_optimizer": self.shard_optimizer,
            "shard_params": self.shard_params == self.mesh.size or self.shard_params,
            "accumulate": self.accumulate,
            "recompute": self.recompute,
            "tile_bytes": self.tile_bytes and as_keyword(self.tile_bytes),
        }

    def layouts(self) -> list[tuple[StateLayout, bool]]:
        """The layouts that dpjax may choose, from the least sharded to the most.

        Each comes with whether to stay in it at any cost, as the last with whole parameters.
        """
        link, own = topology_of(self.mesh).link, self.choice.layout
        may_shard = self.shard_optimizer or "shard_optimizer" in self.unset
        if self.shard_params or not may_shard or link.devices == 1:
            return [(own, True)]
        found = [(own, False)] if not self.shard_optimizer else []
        found.append(((True, False), True))
        if "shard_params" in self.unset and not isinstance(self.compression, PowerSGD):
            if 1 < link.per_host < link.devices:
                found.append(((self.shard_optimizer, link.per_host), False))
            found.append(((self.shard_optimizer, link.devices), True))
        return found

    @property
    def compiler_options(self) -> dict[str, Any]:
        platform = self.mesh.devices.flat[0].platform
        return compiler_options(platform, self.shard_params, self.shard_params < self.mesh.size)

    def training(self, trainable: Any, loss_fn: Any) -> "Options":
        return replace(self, trainable=trainable, frozen=frozen_by(loss_fn))

    def needing_split(self) -> list[str]:
        """The options that were set, and that plain `jit` cannot honour, as the user wrote them."""
        plain = Options(self.mesh)
        names = (x for x in _NEEDING_SPLIT if x not in self.unset)
        chosen = {name: vars(self)[name] for name in names if vars(self)[name] != vars(plain)[name]}
        return [f"{name}={list(x) if name == 'sparse' else x!r}" for name, x in chosen.items()]

    def terms(self) -> dict[str, Any]:
        """What all processes must agree on before they compile."""
        topology = topology_of(self.mesh)
        switch = {"DPJAX_SCHEDULING": scheduling_is_on()} if topology.link.gpu else {}
        # What is trained shows in the program. As an option it may be a whole tree.
        own = {name: x for name, x in vars(self).items() if name not in ("trainable", "frozen")}
        return own | {"mesh": topology, "unset": sorted(self.unset)} | switch

    def checked(self, has_state: bool = True) -> "Options":
        """These options, validated and in canonical form.

        Without `has_state`, there is no `TrainState` for a reducer to keep anything in.
        """
        names = (self.sparse,) if isinstance(self.sparse, str) else self.sparse
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"sparse={names!r} is not valid. Pass paths like ['embed/embedding'].")
        if type(self.compressor).init is not Reducer.init and not has_state:
            raise ValueError(
                f"{self.compression} keeps state between steps, and value_and_grad has none. "
                'Use make_train_step, or compression="bf16".'
            )
        if self.shard_params and isinstance(self.compression, PowerSGD):
            raise ValueError(
                "PowerSGD does not work with shard_params: each device would keep a whole copy of "
                'the gradient as error feedback. Use compression="bf16".'
            )
        written = vars(Options(self.mesh))
        unset = {name: written[name] for name in _CHOSEN if vars(self)[name] is None}
        own = replace(self, **unset)
        return replace(
            own,
            accumulate=check_count("accumulate", own.accumulate, most=MOST_MICRO_BATCHES),
            bucket_bytes=cost_model.check_bucket_bytes(own.bucket_bytes),
            sparse=tuple(sorted(names)),
            shard_optimizer=check_flag("shard_optimizer", own.shard_optimizer)
            and own.mesh.size > 1,
            shard_params=_group_size(own.shard_params, own.mesh.size),
            global_batch=check_global_batch(own.global_batch),
            recompute=_level(own.recompute),
            tile_bytes=own.tile_bytes is not False and _limit("tile_bytes", own.tile_bytes),
            memory=_memory(own.memory, own.mesh),
            unset=frozenset(unset),
        )


def _level(recompute: Any) -> str | bool:
    if isinstance(recompute, bool | np.bool_):
        return bool(recompute) and LEVELS[-1]
    if recompute not in LEVELS:
        levels = ", ".join(f'"{level}"' for level in LEVELS)
        raise ValueError(f"recompute={recompute!r} is not valid. Pass None, False, {levels}.")
    return recompute


def _limit(name: str, value: Any) -> int:
    size = check_bytes(name, value)
    return size < math.inf and int(size)


def _memory(memory: Any, mesh: Mesh) -> int:
    return int(_USABLE * memory_of(mesh) if memory is None else _limit("memory", memory))


def _group_size(shard_params: Any, devices: int) -> int:
    if isinstance(shard_params, bool | np.bool_):
        shard_params = devices if shard_params else 1
    if not isinstance(shard_params, int | np.integer) or shard_params < 1:
        raise ValueError(
            f"shard_params={shard_params!r} is not valid. Pass True, False, or the number of "
            "devices that share one copy of the model."
        )
    # A script for hosts of eight also runs on fewer devices.
    if devices % (size := min(int(shard_params), devices)):
        sizes = ", ".join(str(n) for n in range(2, devices + 1) if devices % n == 0)
        raise ValueError(
            f"shard_params={shard_params} does not divide the {devices} devices into equal groups. "
            f"Pass True, or one of {sizes}."
        )
    return size > 1 and size


def _compressor(compression: Compression) -> Reducer:
    if isinstance(compression, PowerSGD):
        return PowerSGDReducer(compression.rank)
    if compression not in (None, *COMPRESSORS):
        names = ", ".join(f'"{name}"' for name in COMPRESSORS)
        raise ValueError(
            f"compression={compression!r} is not valid. Pass None, {names} or dpjax.PowerSGD(rank)."
        )
    return COMPRESSORS[compression] if compression else AllReduce()
