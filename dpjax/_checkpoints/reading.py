"""Reading a checkpoint's arrays with Orbax, and checking them.

Each process reads its own shards. A replicated array is read by one process and sent to the others,
so that the storage serves it once, however large the job is.
"""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh

from dpjax import host
from dpjax._checkpoints import checksums, retries
from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Keys, Manifest, name_of
from dpjax._launch.faults import name_ranks
from dpjax._runtime import activity
from dpjax._runtime.mesh import replicated
from dpjax._runtime.world import host_mesh, init

Shape = jax.ShapeDtypeStruct
_SENT_BYTES = 2**26  # Leaves are sent in groups of about this size, to bound host memory.


def read_arrays(
    directory: Directory, step: int, manifest: Manifest, wanted: Mapping[Keys, Shape]
) -> dict[Keys, jax.Array]:
    """Reads the `wanted` arrays and verifies their checksums.

    All processes raise if any finds damage.
    """
    as_bytes = {keys for keys in wanted if name_of(keys) in manifest.get("as_bytes", ())}
    shapes = {k: x.update(dtype=np.uint8) if k in as_bytes else x for k, x in wanted.items()}
    readers, on_host = _readers(shapes), replicated(Mesh(host_mesh().local_devices, ("host",)))
    frozen = manifest.get("frozen", {"leaves": [], "folder": ""})
    names, parts = set(frozen["leaves"]), dict[epath.Path, dict[Keys, Shape]]()
    for keys, x in shapes.items():
        is_frozen = name_of(keys) in names
        folder = directory.frozen_folder(frozen["folder"]) if is_frozen else directory.folder(step)
        if keys not in readers:
            parts.setdefault(folder, {})[keys] = x
        elif readers[keys] == init().rank:
            parts.setdefault(folder, {})[keys] = x.update(sharding=on_host)
    arrays = _read_together(directory, step, parts)
    for reader, group in _groups(readers, shapes):
        own = [np.asarray(arrays.pop(keys)) for keys in group] if reader == init().rank else None
        for keys, value in zip(group, host.broadcast_object(own, reader) or (), strict=True):
            arrays[keys] = _on_each_device(value, shapes[keys].sharding)
    arrays = {keys: arrays[keys] for keys in wanted}
    entries = {keys: manifest["leaves"][name_of(keys)] for keys in wanted}
    flat = [keys for keys in wanted if name_of(keys) in manifest.get("flattened", ())]
    sizes = {keys: math.prod(contents.parsed(entries[keys][0])[1]) for keys in flat}
    sums = checksums.on_all_replicas(arrays, sizes)
    if changed := [k for k, own in sums.items() if entries[k][1] not in (None, own.checksum)]:
        raise directory.damaged(step, f"wrong checksum of {', '.join(map(name_of, changed[:8]))}")
    return arrays | {k: contents.from_bytes(arrays[k], wanted[k].dtype) for k in as_bytes}


def _nbytes(x: Shape) -> int:
    return x.size * x.dtype.itemsize


def _readers(shapes: Mapping[Keys, Shape]) -> dict[Keys, int]:
    """The process that reads each replicated leaf, so that all read about equally much."""
    if init().size == 1:
        return {}
    whole = [keys for keys, x in shapes.items() if x.sharding.is_fully_replicated]
    loads, readers = np.zeros(init().size, np.int64), {}
    for keys in sorted(whole, key=lambda keys: -_nbytes(shapes[keys])):
        readers[keys] = reader = int(loads.argmin())
        loads[reader] += _nbytes(shapes[keys])
    return readers


def _groups(
    readers: Mapping[Keys, int], shapes: Mapping[Keys, Shape]
) -> Iterator[tuple[int, list[Keys]]]:
    for reader in sorted(set(readers.values())):
        own = [keys for keys in readers if readers[keys] == reader]
        numbers = np.cumsum([_nbytes(shapes[keys]) for keys in own]) // _SENT_BYTES
        for number in np.unique(numbers):
            yield reader, [own[i] for i in np.flatnonzero(numbers == number)]


def _on_each_device(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    # One copy each: on the CPU a device may keep the host's buffer, which donation would overwrite.
    copies = [jax.device_put(value.copy(), device) for device in sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(value.shape, sharding, copies)


def _read_together(
    directory: Directory, step: int, parts: Mapping[epath.Path, Mapping[Keys, Shape]]
) -> dict[Keys, jax.Array]:
    """Reads this process's `parts`, and returns once all processes have read theirs."""
    arrays, failure = dict[Keys, jax.Array](), None
    try:
        for folder, shapes in parts.items():
            arrays |= _read_twice(folder / "state", shapes)
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain ones too.
        failure = error
    text = failure and f"{type(failure).__name__}: {str(failure)[:300]}"
    failures = host.all_gather_object((text, retries.is_passing(failure)))
    if not (ranks := [rank for rank, (text, _) in enumerate(failures) if text]):
        return arrays
    where = f"on {name_ranks(ranks)}: " if len(failures) > 1 else ""
    if "RESOURCE_EXHAUSTED" in (why := f"{where}{failures[ranks[0]][0]}") or "MemoryError" in why:
        raise MemoryError(f"{directory.folder(step)} does not fit ({why})") from failure
    if any(is_passing for _, is_passing in failures):
        raise retries.unreadable(directory.folder(step), why) from failure
    raise directory.damaged(step, why) from failure


def _read_twice(path: epath.Path, shapes: Mapping[Keys, Shape]) -> dict[Keys, jax.Array]:
    """Reads an Orbax item, and tries again after any failure.

    Orbax takes a file for missing if it cannot be seen, so no single failure proves damage.
    """
    try:
        return _read_item(path, shapes)
    except Exception:
        time.sleep(retries.PAUSES[0])
    return retries.retried(lambda: _read_item(path, shapes))


def _read_item(path: Any, shapes: Mapping[Keys, Shape]) -> dict[Keys, jax.Array]:
    """Reads an Orbax item through its handler.

    A `Checkpointer` would end in a barrier, which a process that failed would miss.
    """

    def how(x: Shape) -> ocp.ArrayRestoreArgs:
        # Not strict, so that Orbax adds or drops padding. Types and checksums are compared anyway.
        layout: Any = {"sharding": x.sharding, "global_shape": x.shape, "dtype": x.dtype}
        return ocp.ArrayRestoreArgs(**layout, strict=False)

    item = contents.nest(shapes)
    args = ocp.args.PyTreeRestore(item, jax.tree.map(how, item), partial_restore=True)
    with activity.working():
        found = contents.flatten(ocp.PyTreeCheckpointHandler().restore(path, args=args))
    for keys in shapes:
        if not isinstance(found.get(keys), jax.Array):
            raise KeyError(name_of(keys))
    return {keys: found[keys] for keys in shapes}
