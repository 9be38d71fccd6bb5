"""Turning a state into a manifest and arrays, and handing those to Orbax."""

import glob
import hashlib
import json
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from dpjax._checkpoints import checksums
from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import draft_of
from dpjax._checkpoints.format import Keys, Manifest, name_of
from dpjax._checkpoints.location import is_bucket
from dpjax._collectives.shards import is_shard
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path, listing
from dpjax._runtime import activity
from dpjax._step import replicas

_WRITE_SECONDS = 24 * 3600


class Snapshot(NamedTuple):
    manifest: Manifest
    arrays: dict[Keys, jax.Array]
    frozen: dict[Keys, jax.Array]


def snapshot(state: PyTree) -> Snapshot:
    """The manifest and the arrays to save for `state`.

    The manifest names the frozen leaves' folder only by their fingerprint so far.
    """
    leaves = contents.flatten(state)
    arrays, kinds = contents.stored(leaves), contents.types(leaves)
    as_bytes = [keys for keys, x in arrays.items() if contents.needs_bytes(x.dtype)]
    arrays |= {keys: contents.to_bytes(arrays[keys]) for keys in as_bytes}
    sizes = {keys: math.prod(x.shape) for keys, x in leaves.items() if is_shard(x)}
    frozen = [keys for keys in _frozen_keys(state) if keys in arrays]
    sums = checksums.on_all_replicas(arrays, sizes, frozen)
    if unequal := [keys for keys, own in sums.items() if own.checksum is None]:
        for keys in unequal:  # One at a time, since they may lie on different devices.
            replicas.require_equal(leaves[keys], name_of(keys))
        warnings.warn(
            "these leaves differ between devices, by no more than rounding:"
            f"{listing(map(name_of, unequal))}They are saved, in parts from each copy, with no "
            "checksum. If the program is deterministic, a device may be faulty.",
            stacklevel=4,
        )
    totals = {name_of(keys): own.checksum for keys, own in sums.items()}
    entries = {name: [kind, totals.get(name)] for name, kind in kinds.items()}
    manifest: Manifest = {"format": contents.FORMAT, "leaves": entries}
    if not_finite := [name_of(keys) for keys, own in sums.items() if not own.is_finite]:
        manifest["not_finite"] = not_finite
    if not isinstance(state, TrainState):
        manifest["is_train_state"] = False
    if as_bytes:
        manifest["as_bytes"] = list(map(name_of, as_bytes))
    if sizes:
        manifest["flattened"] = list(map(name_of, sizes))
    if frozen := [keys for keys in frozen if keys not in unequal]:
        text = json.dumps([[keys, kinds[name_of(keys)], sums[keys]] for keys in frozen])
        folder = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        manifest["frozen"] = {"folder": folder, "leaves": list(map(name_of, frozen))}
    apart = {keys: arrays.pop(keys) for keys in frozen}
    return Snapshot(manifest, arrays, apart)


def _frozen_keys(state: PyTree) -> list[Keys]:
    if not isinstance(state, TrainState):
        return []
    params = zip(contents.flatten({"params": state.params}), by_path(state.params), strict=True)
    return [keys for keys, path in params if path in state.origin.layout.frozen]


def checked_score(score: Any) -> dict[str, float]:
    """The score as an entry of a manifest.

    As a part of a manifest. A score that is not finite counts as none.
    """
    if score is None:
        return {}
    if isinstance(score, str | bytes) or not hasattr(score, "__float__") or jnp.ndim(score):
        raise TypeError(f"score is {score!r}. Pass one number.")
    return {"score": float(score)} if math.isfinite(score) else {}


def as_json(value: Any, name: str) -> Any:
    """A copy of `value` that comes back from JSON as it is, with arrays and tuples as lists."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: as_json(x, f"{name}[{key!r}]") for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(x, f"{name}[{i}]") for i, x in enumerate(value)]
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), name)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{name} is {value!r}, which JSON cannot hold. Use numbers, text, lists, and dicts whose "
        "keys are text."
    )


def uneven_devices() -> str | None:
    """Why Orbax cannot save, if the processes have different numbers of devices."""
    counts = sorted(set(Counter(device.process_index for device in jax.devices()).values()))
    if len(counts) == 1:
        return None
    return (
        f"this job cannot save checkpoints: its processes have from {counts[0]} to {counts[-1]} "
        "devices, and Orbax needs as many in each. Give all nodes the same --devices-per-process."
    )


class Writer:
    """Writes checkpoints in the background, with Orbax's `AsyncCheckpointer`.

    It avoids Orbax's `CheckpointManager`, in which all processes hang when one fails to write.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._orbax: ocp.AsyncCheckpointer | None = None
        self.attempt = ""
        """A new name for each save, which all processes share."""

    @property
    def is_open(self) -> bool:
        return self._orbax is not None

    def write_frozen(self, folder: epath.Path, arrays: Mapping[Keys, jax.Array]) -> None:
        """Writes the frozen leaves and waits, since a checkpoint must not appear before they do."""
        self._start(folder, force=True, state=ocp.args.StandardSave(contents.nest(arrays)))
        self.wait()

    def start(self, folder: epath.Path, arrays: dict[Keys, jax.Array], manifest: Manifest) -> None:
        if any(next(iter(x.devices())).platform == "cpu" for x in arrays.values()):
            arrays = jax.tree.map(jnp.copy, arrays)  # Orbax would read memory that a step reuses.
        state = ocp.args.StandardSave(contents.nest(arrays))
        self._start(folder, force=False, state=state, manifest=ocp.args.JsonSave(manifest))

    def _start(self, folder: epath.Path, force: bool, **items: Any) -> None:
        with activity.working():
            self._orbax = self._orbax or self._checkpointer()
            self._orbax.save(folder, args=ocp.args.Composite(**items), force=force)

    def _checkpointer(self) -> ocp.AsyncCheckpointer:
        # To merge what the processes wrote, Orbax reads the path as a pattern. With "[64,64]" in
        # it, it finds nothing and leaves an unreadable checkpoint. A folder for each array works.
        merged = glob.escape(str(self._directory)) == str(self._directory)
        registry = ocp.handlers.create_default_handler_registry(
            state=ocp.StandardCheckpointHandler(use_ocdbt=merged),
            manifest=ocp.JsonCheckpointHandler(),
        )
        handler = ocp.CompositeCheckpointHandler(handler_registry=registry)
        drafts = None if is_bucket(self._directory) else self._drafts()
        return ocp.AsyncCheckpointer(
            handler, timeout_secs=_WRITE_SECONDS, temporary_path_class=drafts
        )

    def _drafts(self) -> Any:
        """Gives each save a folder of its own to write in, where Orbax has one for each step.

        A node that was frozen during a save goes on writing when it wakes, and by then the others
        may be saving that step again.
        """
        writer = self

        class Draft(ocp.path.atomicity.AtomicRenameTemporaryPath):
            @classmethod
            def from_final(cls, final_path: epath.Path, **options: Any) -> Any:
                return cls(draft_of(final_path, writer.attempt), final_path, **options)

        return Draft

    def wait(self) -> None:
        # Only this process raises. The others may be blocked inside Orbax, and could not agree.
        try:
            with activity.working():
                if self._orbax:
                    self._orbax.wait_until_finished()
        except Exception as error:
            self._orbax = None
            raise OSError(
                f"a checkpoint could not be written to {self._directory}, and the earlier ones "
                f"remain. Check its free space and permissions. ({str(error)[:300]})"
            ) from error

    def close(self) -> None:
        self.wait()
        if self._orbax:
            self._orbax.close()
            self._orbax = None
