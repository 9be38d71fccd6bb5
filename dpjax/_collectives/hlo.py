"""Reading the collectives out of a compiled program's text."""

import math
import re
from typing import NamedTuple

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (.*?) ({_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    nbytes: int


def compiled_collectives(text: str) -> tuple[Collective, ...]:
    return tuple(Collective(kind, _bytes(shape)) for shape, kind in _COLLECTIVE.findall(text))


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(n) for n in sizes.split(",") if n) // 8
        for bits, sizes in _ARRAY.findall(shapes)
    )
