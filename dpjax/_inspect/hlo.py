"""Reading the collectives, and what runs beside them, out of a compiled program's text."""

import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|_computations?)=\{?((?:%[\w.-]+(?:, (?=%))?)+)")
_NAME = re.compile(r"%([\w.-]+)")


class Collective(NamedTuple):
    kind: str
    nbytes: int
    """Of its operands or its results, whichever are larger."""
    times: int
    """How often it runs, where loops have known lengths."""
    beside: int | None
    """The model's matrix products and convolutions between its start and its end, or None if it
    blocks."""
    scope: str


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    rest: str

    def called(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLED.findall(self.rest)))


def compiled_collectives(text: str) -> tuple[Collective, ...]:
    """In the order of the schedule."""
    computations = _parse(text)

    @functools.cache
    def products(computation: str) -> int:
        return sum(map(work, computations[computation]))

    def work(op: _Instruction) -> int:
        if "dpjax_optimizer" in op.rest or "dpjax_powersgd" in op.rest or "-done" in op.opcode:
            return 0
        own = op.opcode in ("dot", "convolution") or re.search(r'"__(cublas|cudnn)\$', op.rest)
        return bool(own) + sum(map(products, op.called()))

    def walk(computation: str, times: int) -> Iterator[Collective]:
        ops = computations[computation]
        shapes = {op.name: op.shape for op in ops}
        ends = {op.operands[0]: i for i, op in enumerate(ops) if op.opcode.endswith("-done")}
        for i, op in enumerate(ops):
            kind, end = op.opcode.removesuffix("-start"), ends.get(op.name, i)
            if kind in _KINDS:
                given = sum(_bytes(shapes[name]) for name in op.operands)
                scope = re.search(r"dpjax_(?!step)\w+(?!.*dpjax_)", op.rest)
                nbytes = max(given, _bytes(ops[end].shape))
                found = [Collective(kind, nbytes, times, None, scope[0] if scope else "")]
            else:
                rounds = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.rest)
                inner = times * int(rounds[1]) if rounds else times
                found = [c for name in op.called() for c in walk(name, inner)]
            # jax 0.10 prints a blocking collective as a start and a done too.
            if found and end > i and '"is_sync":true' not in op.rest:
                found = [c._replace(beside=sum(map(work, ops[i + 1 : end]))) for c in found]
            yield from [] if op.opcode.endswith("-done") else found

    return tuple(walk("ENTRY", 1))


def overlapped(collectives: tuple[Collective, ...]) -> float:
    """The share of the summed bytes that travel beside a matrix product or convolution."""
    sums = [c for c in collectives if c.kind in ("all-reduce", "reduce-scatter")]
    total = sum(c.nbytes * c.times for c in sums)
    return sum(c.nbytes * c.times for c in sums if c.beside) / total if total else 0.0


def _parse(text: str) -> dict[str, list[_Instruction]]:
    computations: dict[str, list[_Instruction]] = {}
    ops: list[_Instruction] = []
    for line in text.splitlines():
        if head := _COMPUTATION.match(line):
            ops = computations["ENTRY" if head[1] else head[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, rest = found.groups()
            ops.append(_Instruction(name, shape, opcode, _NAME.findall(operands), rest))
    return computations


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(n) for n in sizes.split(",") if n) // 8
        for bits, sizes in _ARRAY.findall(shapes)
    )
