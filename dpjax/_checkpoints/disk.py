"""A run's directory: listing, writing, reading and removing its checkpoints."""

import dataclasses
import glob
import os
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from dpjax import host
from dpjax._checkpoints import error_feedback
from dpjax._checkpoints import format as contents
from dpjax._collectives.shards import padded_like, unpadded
from dpjax._core.state import TrainState
from dpjax._core.trees import differences, listing
from dpjax._execute.replicate import mesh_of
from dpjax._runtime import activity
from dpjax._runtime.world import init

_UNFINISHED = ".orbax-checkpoint-tmp"
_WRITE_SECONDS = 24 * 3600


def steps(directory: Path) -> list[int]:
    names = os.listdir(directory) if directory.exists() else []
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def is_checkpoint(directory: Path) -> bool:
    return (directory / "manifest/metadata").exists()


def writer(directory: Path) -> ocp.AsyncCheckpointer:
    """Not Orbax's CheckpointManager: when one process fails to write, all hang in it."""
    # To merge what the processes wrote, Orbax reads the path as a pattern. With "[64,64]" in it,
    # it finds nothing and leaves a checkpoint that cannot be read. A folder for each array works.
    merged = glob.escape(str(directory)) == str(directory)
    handlers = {
        "state": ocp.StandardCheckpointHandler(use_ocdbt=merged),
        "manifest": ocp.JsonCheckpointHandler(),
    }
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=ocp.handlers.create_default_handler_registry(**handlers)
    )
    return ocp.AsyncCheckpointer(handler, timeout_secs=_WRITE_SECONDS)


def tidy(directory: Path, keep: int | None) -> None:
    """Runs between saves. Renaming first leaves no half-deleted checkpoint."""
    if not init().is_main:
        return
    # A numbered directory without a manifest is somebody else's.
    ours = [n for n in steps(directory) if is_checkpoint(directory / str(n))]
    for step in ours[:-keep] if keep else []:
        old = directory / str(step)
        old.rename(old.with_suffix(_UNFINISHED))
    for unfinished in directory.glob(f"[0-9]*{_UNFINISHED}"):
        shutil.rmtree(unfinished, ignore_errors=True)


def manifest(directory: Path, step: int) -> dict[str, Any]:
    found = _read(directory, step, manifest=ocp.args.JsonRestore()).manifest
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        raise _damaged(directory, step, "its manifest has no format")
    if not 1 <= found["format"] <= contents.FORMAT:
        raise ValueError(
            f"the checkpoint {directory / str(step)} has format {found['format']}, "
            f"and this dpjax reads formats 1 to {contents.FORMAT}. Upgrade dpjax."
        )
    return found


def _read(directory: Path, step: int, **items: Any) -> Any:
    try:
        with activity.working(), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            return reader.restore(directory / str(step), ocp.args.Composite(**items))
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain ones too.
        raise _damaged(directory, step, f"{type(error).__name__}: {str(error)[:300]}") from error


def _damaged(directory: Path, step: int, why: str) -> Exception:
    return ValueError(
        f"the checkpoint {directory / str(step)} is damaged or not dpjax's ({why}). "
        "Move it away to resume from the one before."
    )


def load(directory: Path, step: int, state: TrainState) -> TrainState:
    """The checkpoint, laid out like `state`."""
    mesh, header = mesh_of(state), manifest(directory, step)
    saved, fresh = header["leaves"], {}
    if not any(name.startswith("compression/") for name in saved):  # Compression starts here.
        fresh = {"compression": state.compression}
        state = dataclasses.replace(state, compression=None)
    whole = unpadded(state, mesh)
    on_disk = contents.keys_on_disk(whole, header["format"])
    leaves = {on_disk[keys]: x for keys, x in contents.flatten(whole).items()}
    leaves = contents.retired(state.params, header, mesh) | leaves
    errors = {own: "/".join(own) for keys, own in on_disk.items() if error_feedback.is_error(keys)}
    kinds = {name: kind for name, (kind, _) in saved.items()}
    sides = kinds, contents.types(leaves)
    if wrong := differences(*(error_feedback.for_any_devices(x, errors.values()) for x in sides)):
        lines = [f"{name}: {was} in the checkpoint, {now} here" for name, was, now in wrong]
        raise ValueError(
            f"the checkpoint {directory / str(step)} does not fit this state:"
            f"{listing(lines)}Build the same model and optimizer, or use another directory."
        )
    shapes = {
        keys: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        for keys, x in contents.stored(leaves).items()
    }
    shapes |= {k: error_feedback.as_saved(kinds[name], shapes[k]) for k, name in errors.items()}
    wanted = ocp.args.StandardRestore(contents.nest(shapes), strict=not errors)
    found = contents.flatten(_read(directory, step, state=wanted).state)
    arrays = {keys: found[keys] for keys in shapes}
    # Each process has read for itself, and so checks for itself.
    changed = [name for name, x in contents.checksums(arrays).items() if x != saved[name][1]]
    if changed := sorted({name for own in host.all_gather_object(changed) for name in own}):
        raise _damaged(directory, step, f"wrong checksum of {', '.join(changed[:8])}")
    arrays |= {keys: error_feedback.for_mesh(arrays[keys], mesh) for keys in errors}
    arrays = {keys: arrays[own] for keys, own in on_disk.items() if own in arrays}
    return dataclasses.replace(padded_like(state, contents.rebuild(whole, arrays), mesh), **fresh)
