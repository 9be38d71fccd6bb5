"""Giving each of an optimizer's matrices one *owner*: the one device of a group that works on it.

Regions whose tasks are the same function form a *pool*. A pool runs in *rounds*, in which each
device has equally many tasks, so that matrices of different parameters can fill a round together.
An owner gets a sharded matrix by an all-to-all, and returns its shards in the same way. It has a
replicated matrix already, and the results are all-gathered.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import Shard, is_shard
from dpjax._core.topology import NVLINK, Link
from dpjax._jaxpr.atoms import nbytes, shape_of
from dpjax._jaxpr.programs import Program
from dpjax._partition.shards.gather import moved
from dpjax._partition.shards.tasks import Tasks, tasks_of


class _Job(NamedTuple):
    """A region's tasks, with the arrays and `Shard`s that are its inputs."""

    tasks: Tasks
    args: list[Any]

    @property
    def dims(self) -> tuple[int | None, ...]:
        """Each input's sharded axis, counted in a stack with an entry for each task.

        So 0 means that each shard holds whole matrices, and None that the input is replicated.
        """
        pairs = zip(self.args, self.tasks.stacked, strict=True)
        return tuple((x.dim if own else x.dim + 1) if is_shard(x) else None for x, own in pairs)


def run_on_owners(
    regions: Sequence[tuple[Program, list[Any]]],
    link: Link,
    shards: int | None,
    whole: Callable[[Any], jax.Array],
) -> dict[Any, Any]:
    """The results, by their variables, of those regions that are faster with owners.

    Each region comes with its inputs. `shards` is the size of the groups that a sharded state has,
    and `whole` gathers a `Shard`.
    """
    pools = collections.defaultdict(list)
    for region, args in regions:
        tasks = tasks_of(region)
        # A flattened shard has no axis to exchange, and one that all tasks read is needed whole.
        args = [
            whole(x) if is_shard(x) and (x.dim is None or not (own or tasks.length == 1)) else x
            for x, own in zip(args, tasks.stacked, strict=True)
        ]
        job = _Job(tasks, args)
        pools[tasks.kind(), job.dims].append(job)
    # A replicated state can keep its traffic within each host, at the price of fewer owners.
    sizes = [shards] if shards else sorted({link.per_host, link.devices} - {1})
    rounds: list[tuple[list[_Job], Groups]] = []
    for pool in pools.values():
        size = max(sizes, key=lambda n: sum(_seconds_saved(x, n, link) for x in _rounds(pool, n)))
        rounds += [(x, Groups(size)) for x in _rounds(pool, size) if _seconds_saved(x, size, link)]
    stacks: list[list[jax.Array]] = []
    with jax.named_scope("dpjax_owners"):
        for jobs, groups in rounds:
            args, axes = _own_inputs(jobs, groups)
            if len(stacks) > 1:
                # Otherwise XLA, which has few collectives in flight, sends most results at the end.
                args, stacks[-2] = lax.optimization_barrier((args, stacks[-2]))
            own = jax.vmap(core.jaxpr_as_fun(jobs[0].tasks.jaxpr), axes)(*args)
            stacks.append([_returned(x, jobs[0], groups) for x in own])
    results: dict[Any, Any] = {}
    for (jobs, groups), returned in zip(rounds, stacks, strict=True):
        for i, stack in enumerate(returned):
            results |= _by_variable(jobs, i, stack, groups)
    return results


def _rounds(pool: list[_Job], devices: int) -> Iterator[list[_Job]]:
    """Consecutive jobs, each time until their tasks divide among the devices, and then the rest.

    Short rounds need little memory, and one's results travel while the next computes.
    """
    jobs: list[_Job] = []
    for job in pool:
        jobs.append(job)
        if _count(jobs) % devices == 0:
            yield jobs
            jobs = []
    if jobs:
        yield jobs


def _count(jobs: list[_Job]) -> int:
    return sum(job.tasks.length for job in jobs)


def _seconds_saved(jobs: list[_Job], devices: int, link: Link) -> float:
    """What owners save against every device running every task, or 0 if they save nothing."""
    tasks, dims, count = jobs[0].tasks, jobs[0].dims, _count(jobs)
    each = -(-count // devices)
    inputs = zip(tasks.region.invars, dims, strict=True)
    given = nbytes(v for v, dim in inputs if dim is not None) / tasks.length
    results = nbytes(tasks.region.outvars) / tasks.length
    spans_hosts = link.per_host % devices > 0
    if given:  # Each GPU of a host sends its part of an all-to-all by itself.
        exchanged = each * (given + results) * (link.per_host if spans_hosts else 1)
        more_bytes = (exchanged if any(dims) else 0) - count * given
    else:
        more_bytes = each * devices * results
    bandwidth = NVLINK if link.gpu and not spans_hosts else link.network
    computing = (count - each) * tasks.flops / link.flops
    return max(0, computing - link.latency - more_bytes / bandwidth)


def _own_inputs(jobs: list[_Job], groups: Groups) -> tuple[list[Any], list[int | None]]:
    """The arguments of this device's tasks in one round, and their axes for `vmap`."""
    first, counts = jobs[0], [job.tasks.length for job in jobs]
    each = -(-sum(counts) // groups.size)

    def own_tasks(stacks: list[jax.Array], dim: int | None) -> jax.Array:
        if dim == 0:  # Its shards are whole matrices already.
            return stacks[0]
        # Spare places repeat the last task. Zeros could make NaNs, or a loop that never ends.
        spare = jnp.repeat(stacks[-1][-1:], each * groups.size - sum(counts), 0)
        stack = jnp.concatenate([*stacks, spare])
        if dim is None:
            return lax.dynamic_slice_in_dim(stack, groups.place() * each, each)
        return _exchanged(stack, 0, dim, groups)

    args = [own_tasks([jnp.arange(n, dtype=np.int32) for n in counts], None)]
    axes: list[int | None] = [0]
    for i, (is_stack, dim) in enumerate(zip(first.tasks.stacked, first.dims, strict=True)):
        given = [job.args[i].data if dim is not None else job.args[i] for job in jobs]
        if not is_stack and dim is None and all(x is given[0] for x in given):
            args, axes = [*args, given[0]], [*axes, None]
            continue
        if not is_stack:
            given = [lax.broadcast(x, [n]) for x, n in zip(given, counts, strict=True)]
        args, axes = [*args, own_tasks(given, dim)], [*axes, 0]
    return args, axes


def _returned(own: jax.Array, job: _Job, groups: Groups) -> jax.Array:
    """One result of all of a round's tasks, from that of this device's: whole, or a shard."""
    dim = _result_dim(job, own.shape[1:], groups.size)
    if dim is None:
        return moved(lambda x: lax.all_gather(x, tiled=True, **groups.within), own)
    return _exchanged(own, dim, 0, groups) if dim else own


def _by_variable(jobs: list[_Job], i: int, stack: jax.Array, groups: Groups) -> dict[Any, Any]:
    """Each job's part of `stack`, which is result `i` of all their tasks."""
    dim = _result_dim(jobs[0], jobs[0].tasks.jaxpr.out_avals[i].shape, groups.size)
    counts, results = [job.tasks.length for job in jobs], {}
    parts = [stack] if dim == 0 else lax.split(stack[: sum(counts)], counts)
    for job, part in zip(jobs, parts, strict=True):
        variable = job.tasks.region.outvars[i]
        data, new_axes = (part, 0) if job.tasks.length > 1 else (part[0], 1)
        results[variable] = data if dim is None else Shard(data, shape_of(variable), dim - new_axes)
    return results


def _result_dim(job: _Job, shape: tuple[int, ...], shards: int) -> int | None:
    """The axis to shard a stack of results of `shape` along, as the inputs are, or None."""
    inputs = zip(job.tasks.jaxpr.in_avals[1:], job.dims, strict=True)
    dims = {aval.shape: dim for aval, dim in inputs if dim is not None}
    if not dims or 0 in dims.values():
        return 0 if dims else None
    even = (dim for dim, length in enumerate(shape, 1) if length % shards == 0)
    return dims.get(shape) or next(even, None)


def _exchanged(x: jax.Array, split: int, join: int, groups: Groups) -> jax.Array:
    """`x`, whose shards are cut along `join`, cut along `split` instead."""
    axes: Any = {"split_axis": split, "concat_axis": join, "tiled": True}
    return moved(lambda x: lax.all_to_all(x, **axes, **groups.within), x)
