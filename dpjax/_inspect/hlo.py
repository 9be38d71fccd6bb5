"""Reading a compiled program's text: its instructions, and the collectives among them."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|_computations?)=\{?((?:%[\w.-]+(?:, (?=%))?)+)")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    bits: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.bits * math.prod(self.shape) // 8


class Instruction(NamedTuple):
    name: str
    results: tuple[Array, ...]
    opcode: str
    operands: list["Instruction"]
    called: list[str]
    """The names of its fused computation, its loop body or its branches."""
    attributes: str

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.results)

    @property
    def trips(self) -> int | None:
        """How often it runs what it calls. None for a loop whose length depends on the data."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[1]) if known else None if self.opcode == "while" else 1


Module = dict[str, list[Instruction]]
"""Each computation's instructions in the order of its schedule. The main one is "ENTRY"."""


class Collective(NamedTuple):
    name: str
    kind: str
    nbytes: int
    """The bytes of its operands or of its results, whichever are larger."""
    times: int
    """How often it runs, where loops have known lengths."""
    scope: str


def parse(text: str) -> Module:
    module: dict[str, dict[str, Instruction]] = {}
    ops: dict[str, Instruction] = {}
    for line in text.splitlines():
        if head := _COMPUTATION.match(line):
            ops = module["ENTRY" if head[1] else head[2]] = {}
        elif found := _INSTRUCTION.match(line):
            name, shapes, opcode, inside, rest = found.groups()
            results = tuple(
                Array(int(bits or 8), tuple(int(n) for n in sizes.split(",") if n))
                for bits, sizes in _ARRAY.findall(shapes)
            )
            called = _NAME.findall(" ".join(_CALLED.findall(rest)))
            called += re.findall(r"to_apply=%([\w.-]+)", rest) if opcode == "call" else []
            operands = [ops[operand] for operand in _NAME.findall(inside)]
            # A parameter's number stands where others have operands.
            rest = inside if opcode == "parameter" else rest
            ops[name] = Instruction(name, results, opcode, operands, called, rest)
    return {name: list(ops.values()) for name, ops in module.items()}


def collectives_of(module: Module) -> tuple[Collective, ...]:
    """The module's collectives, in the order in which they start."""

    def walk(computation: str, times: int) -> Iterator[Collective]:
        ops = module[computation]
        ends = {op.operands[0].name: op for op in ops if op.opcode.endswith("-done")}
        for op in ops:
            if (kind := op.opcode.removesuffix("-start")) in COLLECTIVES:
                nbytes = max(sum(x.nbytes for x in op.operands), ends.get(op.name, op).nbytes)
                scope = re.search(r"dpjax_(?!step)\w+(?!.*dpjax_)", op.attributes)
                yield Collective(op.name, kind, nbytes, times, scope[0] if scope else "")
            elif not op.opcode.endswith("-done"):
                for name in op.called:
                    yield from walk(name, times * (op.trips or 1))

    return tuple(walk("ENTRY", 1))


def group_size(op: Instruction, devices: int) -> int:
    """How many devices take part in one instance of a collective. XLA has three notations."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", op.attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", op.attributes):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{('.*?)\}", op.attributes):
        lengths = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or lengths[name]) for name, part in axes)
    return devices
