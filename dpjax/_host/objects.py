"""Python values as payloads. Large arrays stay out of the pickle, so neither side copies them."""

import io
import pickle
from typing import Any

import jax
import numpy as np

from dpjax._core.dtypes import is_key
from dpjax._host.exchange import Segments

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
    """The number of parts, their sizes, the pickle, and then its large buffers, aligned."""
    buffers: list[np.ndarray] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _SMALL
        if not small:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return small

    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5, buffer_callback=in_band).dump(obj)
    except Exception as error:
        raise TypeError(
            f"the value cannot be pickled ({error}). Send plain data: numbers, strings, arrays, "
            "containers, and instances of classes defined at the top of a module."
        ) from error
    parts = [np.frombuffer(stream.getbuffer(), np.uint8), *buffers]
    segments = [np.array([len(parts), *(part.size for part in parts)], "<i8").view(np.uint8)]
    end = segments[0].size
    for part in parts:
        segments += [_PADDING[: -end % _ALIGNMENT], part]
        end += -end % _ALIGNMENT + part.size
    return segments


def decode(payload: np.ndarray) -> Any:
    end = 8 * (1 + int(payload[:8].view("<i8")[0]))
    parts = []
    for size in payload[8:end].view("<i8").tolist():
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(payload[start:end].data)
    return pickle.loads(parts[0], buffers=parts[1:])
