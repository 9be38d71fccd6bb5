"""The checked options of a step."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

from jax.sharding import Mesh

from dpjax._checks import check_count, check_flag
from dpjax._collectives.costs import BucketBytes, Link, check_bucket_bytes, link_of
from dpjax._collectives.low_rank import PowerSGD
from dpjax._collectives.sums import WIRES
from dpjax._world.join import host_count

Compression = Literal["bf16", "fp16"] | PowerSGD | None


@dataclasses.dataclass(frozen=True)
class Options:
    accumulate: int
    bucket_bytes: BucketBytes
    compression: Compression
    sparse: tuple[str, ...]
    shard_optimizer: bool
    link: Link
    global_batch: bool | None


def make_options(
    mesh: Mesh,
    accumulate: int,
    bucket_bytes: BucketBytes,
    compression: Compression,
    sparse: Sequence[str],
    shard_optimizer: bool = False,
    global_batch: bool | None = None,
) -> Options:
    paths = table_paths(sparse)
    if not isinstance(compression, PowerSGD) and compression not in (None, *WIRES):
        raise ValueError(
            f"compression={compression!r} is not valid. "
            'Pass None, "bf16", "fp16" or dpjax.PowerSGD(rank).'
        )
    if check_flag("shard_optimizer", shard_optimizer) and paths:
        raise ValueError(
            "shard_optimizer=True does not work with sparse: every device updates the touched "
            "rows of a table, so it needs all of their state. Leave out one of the two."
        )
    hosts = host_count() if mesh.is_multi_process else None
    link = link_of(mesh.devices.flat[0].platform, mesh.size, hosts)
    return Options(
        check_count("accumulate", accumulate),
        check_bucket_bytes(bucket_bytes),
        compression,
        paths,
        bool(shard_optimizer) and mesh.size > 1,
        link if bucket_bytes == "auto" else dataclasses.replace(link, swaps=False),
        check_global_batch(global_batch),
    )


def check_global_batch(value: Any) -> bool | None:
    return None if value is None else check_flag("global_batch", value)


def table_paths(sparse: Sequence[str]) -> tuple[str, ...]:
    paths = (sparse,) if isinstance(sparse, str) else sparse
    if not isinstance(paths, Collection) or not all(isinstance(path, str) for path in paths):
        raise TypeError(f"sparse={sparse!r} is not valid. Pass paths such as ['embed/embedding'].")
    return tuple(sorted(paths))
