"""Loaders' states as JSON, so that restoring one runs no code.

None, booleans, numbers, text and lists stand for themselves. Any other value is an object with one
key, which names its type, as in {"tuple": [1, 2]}.
"""

import base64
import collections
import io
import pickle
import sys
from typing import Any

import numpy as np

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}


def to_json(value: Any, name: str = "the loader's state") -> Any:
    """A copy of `value` that `from_json` turns back into it."""
    kind, torch = type(value), sys.modules.get("torch")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [to_json(x, f"{name}[{i}]") for i, x in enumerate(value)]
    if kind in _SEQUENCES.values():
        return {kind.__name__: to_json(list(value), name)}
    if kind in _MAPPINGS.values():
        items = [[to_json(key, name), to_json(x, f"{name}[{key!r}]")] for key, x in value.items()]
        return {kind.__name__: items}
    if kind is collections.deque:
        return {"deque": to_json([list(value), value.maxlen], name)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if torch and kind is torch.Tensor:
        return {"tensor": to_json(value.numpy(), name)}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": to_json(file.getvalue())}
    raise TypeError(
        f"{name} is a {kind.__name__}, which a checkpoint cannot hold. Build the state from "
        "numbers, text, bytes, arrays, tensors, lists, tuples, sets and dicts."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = from_json(content)
    match kind:
        case "deque":
            return collections.deque(*content)
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            import torch

            return torch.from_numpy(content)
        case "array" | "scalar":
            array = np.load(io.BytesIO(content), allow_pickle=False)
            return array if kind == "array" else array[()]
    return (_SEQUENCES | _MAPPINGS)[kind](content)


def from_pickle(data: bytes) -> Any:
    """A state as format 2 stored it, if it holds only what `to_json` takes."""
    return _PlainUnpickler(io.BytesIO(data)).load()


def _torch_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), weights_only=True)


def _array_from(data: Any, dtype: np.dtype, shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()


class _PlainUnpickler(pickle.Unpickler):
    _ALLOWED = (
        *("builtins.set", "builtins.frozenset", "collections.OrderedDict", "collections.deque"),
        *("numpy.dtype", "torch._utils._rebuild_tensor_v2"),
    )

    def find_class(self, module: str, name: str) -> Any:
        # The libraries' own functions would unpickle again, or take raw memory for objects.
        match path := f"{module}.{name}":
            case "torch.storage._load_from_bytes":
                return _torch_storage
            case "numpy.ndarray":
                return None  # Only ever the first argument of `_reconstruct`.
            case "numpy._core.multiarray._reconstruct":
                return lambda *_: np.empty(0)
            case "numpy._core.multiarray.scalar":
                return lambda dtype, data: np.frombuffer(data, dtype)[0]
            case "numpy._core.numeric._frombuffer":
                return _array_from
        if path not in self._ALLOWED:
            raise ValueError(
                f"the checkpoint's loader state holds a pickled {path}, and restoring that could "
                "run code. Restore through a Checkpoints without data=."
            )
        return super().find_class(module, name)
