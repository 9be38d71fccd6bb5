"""Writing sharded arrays as a model. Process 0 collects and writes one small file at a time."""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from dpjax._checkpoints.location import on_main
from dpjax._core.dtypes import is_key
from dpjax._execute.replicate import refuse_donated
from dpjax._host.exchange import agree, exchange
from dpjax._host.objects import Segments, decode, encode
from dpjax._runtime.world import init
from dpjax._safetensors.folder import (
    INDEX,
    SUFFIX,
    local_path,
    new_file_names,
    portions,
    replace_model,
)

_CALL = "save_safetensors"
_STAGING = ".dpjax-export"
_METADATA = {"format": "pt"}  # transformers refuses a file that does not name a framework.


def save_safetensors(folder: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes `tensors` as Hugging Face's loaders read them. Every process calls it.

    Up to 64 MiB go into `model.safetensors`, and more into several files with an index. Process 0
    writes them, and holds one file's tensors at a time. The new model replaces any earlier one only
    once it is complete. The folder's other files, such as `config.json`, stay.

    Args:
        folder: Where process 0 writes. A path that ends in `.safetensors` names a single file
            instead, as for adapters. Process 0 then holds all of `tensors`.
        tensors: Arrays by name, with any sharding. Of an array that each process has made for
            itself, process 0's is written.

    Example:
        >>> dpjax.save_safetensors("model", {"lm_head.weight": jnp.ones((8, 4), jnp.bfloat16)})
        >>> dpjax.load_safetensors("model/model.safetensors")["lm_head.weight"].shape
        (8, 4)
    """
    agree(lambda: _terms(folder, tensors), "Every process must pass the same tensors.")
    path = local_path(folder)
    is_one_file = path.suffix == SUFFIX
    folder = path.parent if is_one_file else path
    sizes = {name: tensors[name].nbytes for name in sorted(tensors)}
    groups = [list(sizes)] if is_one_file else portions(sizes)
    names = (
        [path.name] if is_one_file else on_main(_CALL, lambda: new_file_names(path, len(groups)))
    )
    files = dict(zip(names, groups, strict=True))
    # Other jobs may be writing other single files into this folder, as in a sweep.
    stem = f"{_STAGING}-{path.name}" if is_one_file else _STAGING
    staging = on_main(_CALL, lambda: _new_staging_folder(folder, stem))

    def commit() -> None:
        if is_one_file:
            (staging / path.name).replace(path)
        elif len(files) == 1:
            replace_model(folder, staging, names)
        else:
            _write(staging / INDEX, lambda file: file.write_text(_index(files, sizes), "utf-8"))
            replace_model(folder, staging, [*names, INDEX])
        shutil.rmtree(staging, ignore_errors=True)

    try:
        for name, group in files.items():
            _export(staging / name, {key: tensors[key] for key in group})
        on_main(_CALL, commit)
    except BaseException:
        if init().is_main:
            shutil.rmtree(staging, ignore_errors=True)
        raise


def _terms(folder: str | os.PathLike[str], tensors: Mapping[str, Any]) -> dict[str, str]:
    """What all processes must agree on. It raises if anything cannot be written."""
    if not isinstance(tensors, Mapping) or not tensors:
        raise TypeError(f"tensors is {tensors!r:.40}. Pass a dict from names to arrays.")
    terms = {"call": _CALL, "one file": str(local_path(folder).suffix == SUFFIX)}
    for name, x in tensors.items():
        where = f"tensors[{name!r}]"
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"{where} needs another name. Use text, such as 'lm_head.weight'.")
        if isinstance(x, jax.core.Tracer):
            raise TypeError(f"{where} is being traced. Call save_safetensors outside jit.")
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            raise TypeError(
                f"{where} is a {type(x).__name__}, not an array. Pass a flat dict of arrays, such "
                "as flax.traverse_util.flatten_dict(params, sep='.') returns."
            )
        refuse_donated(x, where)
        if is_key(x) or not _can_store(x.dtype):
            raise TypeError(f"{where} has dtype {x.dtype}, which safetensors lacks. Cast it.")
        ranks = [rank for rank, _ in _shards(x)]
        terms[where] = f"{x.dtype}{list(x.shape)} in shards from the ranks {ranks}"
    return terms


@functools.cache
def _can_store(dtype: np.dtype) -> bool:
    try:
        safetensors.numpy.save({"": np.empty(0, dtype)})
    except safetensors.SafetensorError:
        return False
    return True


def _shards(x: Any) -> list[tuple[int, Any]]:
    """A rank and a device for one copy of each shard. A NumPy array has no shards."""
    if not isinstance(x, jax.Array):
        return []
    indices: Mapping[Any, Any] = x.sharding.devices_indices_map(x.shape)
    first: dict[str, Any] = {}
    for device in sorted(indices, key=lambda device: device.process_index):
        first.setdefault(str(indices[device]), device)
    return [(0 if x.is_fully_addressable else own.process_index, own) for own in first.values()]


def _export(file: Path, tensors: Mapping[str, Any]) -> None:
    arrays = {name: _on_process_0(x) for name, x in tensors.items()}
    on_main(
        _CALL, lambda: _write(file, lambda x: safetensors.numpy.save_file(arrays, x, _METADATA))
    )


def _on_process_0(x: Any) -> Any:
    """The whole of `x` as a contiguous NumPy array on process 0, and None on the others.

    It travels between hosts, one shard at a time, so no device needs room for all of it.
    """
    if not isinstance(x, jax.Array):
        return np.asarray(x, order="C") if init().is_main else None
    whole = np.empty(x.shape, x.dtype) if init().is_main else None
    # As bytes, since NumPy copies the dtypes it does not know, such as bfloat16, into a pickle.
    bits = np.dtype(f"V{x.dtype.itemsize}")

    def send(rank: int, device: Any) -> tuple[dict[str, str], Segments]:
        if rank != init().rank:
            return {"call": _CALL}, []
        (shard,) = (shard for shard in x.addressable_shards if shard.device == device)
        # A copy, because an array on a GPU keeps what has been read from it in the host's memory.
        values = np.asarray(jax.device_put(shard.data, device, may_alias=False))
        return {"call": _CALL}, encode((shard.index, values.view(bits)))

    for rank, device in _shards(x):
        payloads = exchange(functools.partial(send, rank, device), target=0)
        if whole is not None:
            index, values = decode(payloads[rank])
            whole[index] = values.view(x.dtype)
    return whole


def _index(files: Mapping[str, list[str]], sizes: Mapping[str, int]) -> str:
    weight_map = {name: file for file, names in files.items() for name in names}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    return json.dumps(index, indent=2) + "\n"


def _new_staging_folder(folder: Path, stem: str) -> Path:
    """An empty folder inside `folder`. Earlier ones with this stem were left by killed jobs."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in os.listdir(folder):
        if name.rpartition("-")[0] == stem:
            shutil.rmtree(folder / name, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{stem}-", dir=folder))


def _write(file: Path, write: Callable[[Path], object]) -> None:
    """Calls `write`, and waits until the file is on the disk."""
    try:
        # safetensors makes files that only their owner can read, whatever the umask.
        file.touch()
        usual_mode = file.stat().st_mode
        write(file)
        if file.stat().st_mode != usual_mode:
            file.chmod(usual_mode)
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(
            f"{file.name} could not be written in {file.parent.parent} ({error}). Any earlier "
            "model there is unchanged. Check the disk's space and permissions, and save again."
        ) from error
