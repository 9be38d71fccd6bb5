"""How each gradient of a step travels, and the record of what was sent."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._collectives.costs import Link, Sizes, bucket_sizes
from dpjax._collectives.plan import Bucket, Way, plan_buckets, wide, wide_bytes
from dpjax._collectives.reduce import reduce_buckets
from dpjax._collectives.sums import algorithm, sum_bucket
from dpjax._train.options import Options
from dpjax._train.tables import find_tables
from dpjax._trees import PyTree, is_inexact


class Sent(NamedTuple):
    """A line of `explain`."""

    bucket: Bucket
    algorithm: str
    names: tuple[str, ...]
    times: int = 1
    """The number of layers, if it leaves from inside a scan."""


@dataclasses.dataclass(frozen=True)
class Routes:
    """A step's decisions about its gradients, by their position among the parameters."""

    link: Link
    sizes: Sizes
    ways: Mapping[int, Way]
    """Of the gradients that travel in buckets."""
    several: bool
    """Whether there is more than one bucket's worth to send."""


def is_shared_out(x: Any, devices: int) -> bool:
    """Whether a sharded optimizer keeps an array in pieces."""
    return is_inexact(x) and x.size >= devices


def routes_of(params: PyTree, options: Options, low_rank: Collection[str]) -> Routes:
    leaves, link = jax.tree.leaves(params), options.link
    total, tables = sum(map(wide_bytes, leaves)), find_tables(params, options.sparse)
    wire = options.compression if isinstance(options.compression, str) else None
    ways = {
        # Rounding a table's gradient to zero would change which rows count as touched.
        n: Way(
            wire if jnp.issubdtype(x.dtype, jnp.floating) and n not in tables else None,
            options.shard_optimizer and is_shared_out(x, link.devices),
        )
        for n, x in enumerate(leaves)
        if str(n) not in low_rank
    }
    sizes = bucket_sizes(options.bucket_bytes, link, total)
    return Routes(link, sizes, ways, link.devices > 1 and total > sizes.last)


def send(
    routes: Routes, named: Mapping[str, jax.Array], ways: dict[int, Way] | None = None
) -> tuple[list[Any], tuple[Sent, ...]]:
    """The sums over devices of the leaves in `ways`, and the other leaves as they were."""
    names, leaves, link = list(named), list(named.values()), routes.link
    # A single device has nothing to send, so packing would be all cost.
    plan = plan_buckets(leaves, routes.sizes, ways) if link.devices > 1 else ()
    totals = reduce_buckets(leaves, plan, functools.partial(sum_bucket, link), link.gpu)
    return totals, tuple(_line(bucket, link, names) for bucket in plan)


def leaves_by_layer(routes: Routes, n: int, stacked: Any) -> bool:
    """Whether gradient `n`, which a scan stacks, is worth a collective for each layer."""
    if not routes.several or n not in routes.ways or routes.ways[n].scatter:
        return False
    return wide_bytes(stacked) > routes.sizes.layer * len(stacked)


def send_layer(routes: Routes, n: int, layer: jax.Array) -> jax.Array:
    with jax.named_scope("dpjax_bucket_layer"):
        bucket = _layer_bucket(routes, n, layer, 1)
        return sum_bucket(routes.link, bucket, [layer.astype(bucket.dtype)])[0]


def sent_by_layer(routes: Routes, n: int, stacked: Any, names: Sequence[str]) -> Sent:
    bucket = _layer_bucket(routes, n, stacked, len(stacked))
    return _line(bucket, routes.link, names)._replace(times=len(stacked))


def _layer_bucket(routes: Routes, n: int, x: Any, layers: int) -> Bucket:
    return Bucket(wide(x.dtype), (n,), wide_bytes(x) // layers, routes.ways[n])


def _line(bucket: Bucket, link: Link, names: Sequence[str]) -> Sent:
    return Sent(bucket, algorithm(bucket, link), tuple(names[i] for i in bucket.leaves))
