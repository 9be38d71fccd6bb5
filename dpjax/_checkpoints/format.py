"""What a checkpoint holds.

Format 3: the Orbax item `state` is nested dicts of arrays, keyed by the text of each pytree key.
Random keys are stored as their data, and empty arrays not at all. Sharded arrays are stored in
their whole shapes. A reducer's state is under its parameter's keys, as in
"compression/dense/kernel/error", with one error for each device that saved.

The JSON item `manifest` has these keys, of which all but the first two may be missing. A *name* is
a leaf's keys, as in "params/dense/kernel".

| Key | Value |
| --- | --- |
| `format` | 3 |
| `leaves` | `{name: [type, checksum]}`. The checksum is null if the replicas differed. |
| `flattened` | The names of the optimizer's leaves that are stored flattened, with padding |
| `as_bytes` | The names of the leaves whose bits are stored as uint8, one number in each |
| `frozen` | `{"folder": f, "leaves": names}`: these are in `frozen/<f>/state`, beside the steps |
| `wide` | `{name: dtype}` for 64-bit host values, whose bits are stored in a last axis of uint32 |
| `not_finite` | The names of the leaves that hold a NaN or an infinity |
| `is_train_state` | False for any other pytree |
| `score`, `keep`, `best` | The arguments of those names, where the user has named them |
| `extra` | `Checkpoints.extra` |
| `run`, `lineage`, `branch` | Whose checkpoint it is. See `ownership.py`. |
| `position` | `TrainState.position`, as a list |
| `data` | The stream's `kind`, its `position`, and `count_has_moved_on` (see `epochs.py`) |
| `data.processes` | For `shard_batches`, each loader's state and its shapes on `data.devices` |
| `feeding` | The `sizes` that plain arrays were padded to, on that many `devices` |

Format 2 has `since` in place of `run`: the checkpoints before that step are another run's. It lacks
`keep` and `position`, and its `data` holds pickles, which `data_position.py` reads.

Format 1 has only the first two, and other names for PowerSGD's state: "compression/errors/3" and
"compression/bases/3", by the parameter's position.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from dpjax._collectives.shards import is_shard
from dpjax._core.agreement import checksum
from dpjax._core.dtypes import is_key
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path
from dpjax._loss.traces import overwritten

FORMAT = 3
Keys = tuple[str, ...]
Manifest = dict[str, Any]
_IN_TENSORSTORE = re.compile("bool|u?int8|int4|float8_e(4m3fn|4m3fnuz|4m3b11fnuz|5m2|5m2fnuz)")


def run_of(manifest: Manifest) -> str:
    """The identity of the run that wrote the checkpoint."""
    if "run" in manifest:
        return manifest["run"]
    return checksum(f"{manifest.get('since', 0)} {saved_types(manifest, 'params')}")


def is_train_state(manifest: Manifest) -> bool:
    return manifest.get("is_train_state", True)


def name_of(keys: Keys) -> str:
    return "/".join(keys)


def flatten(state: PyTree) -> dict[Keys, Any]:
    """The state's leaves by their keys.

    A padded `Shard` counts as one leaf, and a lone array is named "value".
    """

    def text(key: Any) -> str:
        return jax.tree_util.keystr((key,), simple=True)

    found = jax.tree.leaves_with_path(state, is_shard)
    leaves = {tuple(map(text, path)) or ("value",): x for path, x in found}
    if any(len({separator.join(keys) for keys in leaves}) < len(found) for separator in "./"):
        raise ValueError(
            "two leaves of the state would be stored under one name, as {'a.b': x} and "
            "{'a': {'b': y}} would. Rename one."
        )
    return leaves


def keys_on_disk(state: TrainState, version: int) -> dict[Keys, Keys]:
    """Where a checkpoint of format `version` has each leaf of `state`."""
    found = {keys: keys for keys in flatten(state)}
    for position, keys in enumerate(flatten(state.params) if version == 1 else ()):
        for new, old in (("error", "errors"), ("shared", "bases")):
            if ("compression", *keys, new) in found:
                found["compression", *keys, new] = "compression", old, str(position)
    return found


def without_retired(params: PyTree, manifest: Manifest) -> dict[str, str]:
    """The saved types, less PowerSGD's state for FP8 scales, which only format 1 may hold."""
    paths = list(by_path(params))
    scales = overwritten(params) if manifest["format"] == 1 else ()
    retired = {
        f"compression/{x}/{paths.index(path)}" for path in scales for x in ("errors", "bases")
    }
    return {name: kind for name, kind in saved_types(manifest).items() if name not in retired}


def types(leaves: Mapping[Keys, Any]) -> dict[str, str]:
    return {name_of(keys): f"{array_of(x).dtype}{list(x.shape)}" for keys, x in leaves.items()}


def saved_types(manifest: Manifest, root: str | None = None) -> dict[str, str]:
    """Each saved leaf's dtype and shape, by name.

    With `root`, only the leaves under that field of the state.
    """
    leaves = manifest["leaves"].items()
    return {name: kind for name, (kind, _) in leaves if root in (None, name.split("/")[0])}


def parsed(kind: str) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape in what `types` gives."""
    dtype, _, shape = kind.partition("[")
    return dtype, tuple(json.loads("[" + shape))


def array_of(leaf: Any) -> Any:
    return leaf.data if is_shard(leaf) else leaf


def stored(leaves: Mapping[Keys, Any]) -> dict[Keys, jax.Array]:
    arrays = {keys: array_of(x) for keys, x in leaves.items()}
    return {k: jax.random.key_data(x) if is_key(x) else x for k, x in arrays.items() if x.size}


def needs_bytes(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and not _IN_TENSORSTORE.fullmatch(dtype.name)


def to_bytes(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}").astype(np.uint8)


def from_bytes(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype)


def nest(leaves: Mapping[Keys, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, last), x in leaves.items():
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = x
    return tree
