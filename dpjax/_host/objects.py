"""Python values as payloads. Large arrays stay out of the pickle, so neither side copies them.

A payload holds, in this order: the length of its signed part; that part, which is the pickle, the
sizes of the large buffers and their number; the signature; and the buffers, aligned. The buffers
are not signed. They only become the elements of arrays, as gradients do.
"""

import pickle
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from dpjax._core.dtypes import is_key
from dpjax._host import signatures

Segments = Sequence[np.ndarray]
"""A payload in parts, each a flat uint8 array, so that large arrays need not be joined first."""
_NUMBER = struct.Struct("<Q")
_ALIGNMENT = 64
_SMALL = 1 << 14  # Smaller buffers cost less inside the pickle.
_PADDING = np.zeros(_ALIGNMENT, np.uint8)


def to_host(x: Any) -> np.ndarray:
    """`x` as a NumPy array. A random key becomes its key data."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Array):
            if not (obj.is_fully_addressable or obj.is_fully_replicated):
                raise ValueError(
                    "it holds an array that is split over processes; see dpjax.predict"
                )
            return np.array(to_host(obj)).__reduce_ex__(5)
        return NotImplemented


def encode(obj: Any) -> Segments:
    buffers: list[np.ndarray] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _SMALL
        if not small:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    # The pickler hands over large `bytes` as they are, so a list saves the copy into a stream.
    signed: list[bytes] = []
    stream = SimpleNamespace(write=signed.append)
    try:
        _Pickler(stream, protocol=5, buffer_callback=in_band).dump(obj)
    except Exception as error:
        raise TypeError(
            f"the value cannot be pickled ({error}). Send plain data: numbers, strings, arrays, "
            "containers, and instances of classes defined at the top of a module."
        ) from error
    signed.append(b"".join(map(_NUMBER.pack, [*map(len, buffers), len(buffers)])))
    head = [_NUMBER.pack(sum(map(len, signed))), *signed, signatures.sign(signed)]
    end = sum(map(len, head))
    segments = [np.frombuffer(x, np.uint8) for x in (head if end > _SMALL else [b"".join(head)])]
    for buffer in buffers:
        segments += [_PADDING[: -end % _ALIGNMENT], buffer]
        end += -end % _ALIGNMENT + buffer.size
    return segments


def decode(payload: np.ndarray) -> Any:
    data = payload.data
    end = _NUMBER.size + int.from_bytes(data[: _NUMBER.size], "little")
    signed = data[_NUMBER.size : end]
    signature = bytes(data[end : end + signatures.SIZE])
    signatures.verify(signed, signature)
    end += len(signature)
    (count,) = _NUMBER.unpack(signed[-_NUMBER.size :])
    buffers = []
    for (size,) in _NUMBER.iter_unpack(signed[-_NUMBER.size * (count + 1) : -_NUMBER.size]):
        start = end + -end % _ALIGNMENT
        end = start + size
        buffers.append(data[start:end])
    return pickle.loads(signed, buffers=buffers)  # It stops at the pickle's own end.
