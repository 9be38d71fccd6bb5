"""Reading a model into shards. Orbax reads the bytes, and this module places and checks them."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

from dpjax._core.agreement import checksum
from dpjax._core.checks import narrow
from dpjax._core.placement import smallest_sharded
from dpjax._core.topology import AXIS
from dpjax._core.trees import listing
from dpjax._host.exchange import agree
from dpjax._runtime import activity
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.world import init
from dpjax._safetensors.folder import local_path, model_files, portions

Shapes = Mapping[str, jax.ShapeDtypeStruct]
_SAME_MODEL = "Every process must load the same model."
_SAMPLES, _SAMPLE_BYTES = 8, 64  # What the processes compare of each file's contents.


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, jax.Array]:
    """A model's tensors by name, as global arrays in their stored dtypes. Every process calls it.

    Large tensors are sharded over all devices, along their first axis that divides evenly, and
    each process reads only its own shards. Rename, transpose, stack and cast them with ordinary
    JAX code, and pass the result to `init`.

    Args:
        path: A `.safetensors` file, an index, or a folder that holds either. Each host may have a
            copy of its own.

    Example:
        >>> dpjax.save_safetensors("model", {"bias": np.arange(3, dtype=np.float16)})
        >>> dpjax.load_safetensors("model")
        {'bias': Array([0., 1., 2.], dtype=float16)}
    """
    mesh = init().mesh
    contents: dict[Path, Shapes] = {}
    arrays: dict[str, jax.Array] = {}

    def inspect() -> dict[str, str]:
        if is_tracing():
            raise TypeError(
                "load_safetensors cannot be traced. Call it first, outside jit or init."
            )
        terms = {"call": "load_safetensors"}
        for number, (file, indexed) in enumerate(model_files(local_path(path)).items(), 1):
            contents[file] = _checked_shapes(file, indexed)
            terms |= {name: f"{x.dtype}{list(x.shape)}" for name, x in contents[file].items()}
            terms[f"file {number}"] = f"contents with checksum {_sampled(file)}"
        return terms

    def read(file: Path, wanted: Shapes) -> dict[str, str]:
        with activity.working():
            arrays.update(_read(file, wanted))
        return {"call": "load_safetensors"}

    agree(inspect, _SAME_MODEL)
    shapes = _placed({name: x for own in contents.values() for name, x in own.items()}, mesh)
    for portion in portions({name: x.size * x.dtype.itemsize for name, x in shapes.items()}):
        for file, own in contents.items():
            if wanted := {name: shapes[name] for name in portion if name in own}:
                agree(functools.partial(read, file, wanted), _SAME_MODEL)
    return dict(sorted(arrays.items()))


def _orbax() -> ocp.Context:
    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    # Without Orbax's barriers, at which the others would wait for a process that has failed.
    context.multiprocessing.active_processes = {jax.process_index()}
    context.safetensors.max_over_read_ratio = 1.0
    return context


def _checked_shapes(file: Path, indexed: set[str] | None) -> Shapes:
    try:
        # Opening checks the header against itself, and against the length of the file.
        with safetensors.safe_open(file, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is truncated or damaged ({error}). Download or copy it again. In a Git "
            "repository, `git lfs pull` replaces pointers by the files."
        ) from error
    try:
        with _orbax():
            shapes = ocp.metadata(file).metadata
    except ValueError as error:
        raise ValueError(f"Orbax cannot read {file}: {error}") from error
    if indexed is not None and indexed != shapes.keys():
        lines = [f"{name} is only in the index" for name in sorted(indexed - shapes.keys())]
        lines += [f"{name} is only in the file" for name in sorted(shapes.keys() - indexed)]
        raise ValueError(
            f"the index is wrong about {file}:{listing(lines)}"
            "Take the index and the files from the same version of the model."
        )
    return shapes


def _sampled(file: Path) -> str:
    """A checksum of a few places in the file, which tells two tunings of one model apart."""
    last = max(file.stat().st_size - _SAMPLE_BYTES, 0)
    samples = []
    with file.open("rb", buffering=0) as stream:
        for start in np.linspace(0, last, _SAMPLES, dtype=np.int64):
            stream.seek(int(start))
            samples.append(stream.read(_SAMPLE_BYTES))
    return checksum(b"".join(samples))


def _placed(shapes: Shapes, mesh: Mesh) -> Shapes:
    """`shapes` with their shardings. Those of the first axis are contiguous in the file."""
    sizes = [x.size for x in shapes.values()]
    smallest = smallest_sharded(sizes, mesh.size) if mesh.size > 1 and any(sizes) else math.inf

    def one(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axes = [axis for axis, length in enumerate(x.shape) if length % mesh.size == 0]
        spec = P(*[None] * axes[0], AXIS) if axes and x.size >= smallest else P()
        return x.update(sharding=NamedSharding(mesh, spec))

    return {name: one(x) for name, x in shapes.items()}


def _read(file: Path, wanted: Shapes) -> dict[str, jax.Array]:
    wide = [name for name, x in wanted.items() if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype]
    with _orbax():
        arrays = ocp.load(file, {name: x for name, x in wanted.items() if name not in wide})
    arrays |= {name: _narrowed(file, name, wanted[name]) for name in wide}
    # The host's buffers are free only once the devices have their copies.
    return jax.block_until_ready(arrays)


def _narrowed(file: Path, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A 64-bit tensor in the 32 bits that JAX holds. Orbax would wrap large values silently."""
    with safetensors.safe_open(file, "numpy") as stored:

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            is_whole = like.sharding.is_fully_replicated
            part = stored.get_tensor(name) if is_whole else stored.get_slice(name)[index]
            return narrow(f"{name} in {file}", part)

        return jax.make_array_from_callback(like.shape, like.sharding, shard)
