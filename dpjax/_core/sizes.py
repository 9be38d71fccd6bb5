"""Numbers of bytes, as users write them and read them."""

import math
import numbers
import re
from typing import Any

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?")
_UNITS = ("GiB", 30), ("MiB", 20), ("KiB", 10)
_LEAST = 256  # Anything less was meant as GiB, or as a share of the memory.


def check_bytes(name: str, value: Any) -> float:
    """The bytes in a number, or in text such as "40GiB" or "1.5 GB". `math.inf` stays as it is."""
    size = float(value) if isinstance(value, numbers.Real) else 0
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip().lower())):
        size = float(found[1]) * (1024 if found[3] else 1000) ** _POWERS.get(found[2], 0)
    if not size >= _LEAST:
        raise ValueError(
            f"{name}={value!r} is not valid. Pass a number of bytes, at least {_LEAST}, or text "
            'with a unit, such as "40GiB" or "500 MB".'
        )
    return math.inf if math.isinf(size) else int(size)


def readable(size: float) -> str:
    """The size in the largest unit that it fills, as "25.7 GiB"."""
    for unit, power in _UNITS:
        if size >= 1 << power:
            return f"{size / (1 << power):,.1f} {unit}"
    return f"{size:.0f} bytes"


def as_keyword(size: int) -> str | int:
    """The shortest exact way to pass the size, as "512MiB"."""
    return next((f"{size >> n}{unit}" for unit, n in _UNITS if not size % (1 << n)), size)
