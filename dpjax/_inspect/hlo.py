"""Reading a compiled program's text: its instructions, and the collectives among them."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|_computations?)=\{?((?:%[\w.-]+(?:, (?=%))?)+)")
_IOTA = r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?"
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
    """What follows its operands. For a parameter it is the number, and for a constant the value."""
    trips: int | None = 1
    """How often it runs what it calls. None for a loop whose length depends on the data."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.results)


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
            rest = inside if opcode in ("parameter", "constant") else rest
            op = Instruction(name, results, opcode, operands, called, rest)
            ops[name] = op._replace(trips=_trips(op, module)) if opcode == "while" else op
    return {name: list(ops.values()) for name, ops in module.items()}


def _trips(loop: Instruction, module: dict[str, dict[str, Instruction]]) -> int | None:
    """A loop's length, if its counter runs from one constant to another.

    XLA notes the length on most such loops, and loses the note when it rewrites one.
    """
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])

    def root(computation: str) -> Instruction:
        return next(reversed(module[computation].values()))

    def operation(op: Instruction, opcode: str) -> list[Instruction]:
        """The two operands of `op`, if it is an `opcode` by itself or alone in a fusion."""
        op = _copied(op)
        if op.opcode != "fusion":
            return list(map(_copied, op.operands)) if op.opcode == opcode else []
        inner = operation(root(op.called[0]), opcode)
        return [
            _copied(op.operands[int(x.attributes)]) if x.opcode == "parameter" else x for x in inner
        ]

    def place(op: Instruction) -> int | None:
        """The place in the loop's state that `op` reads."""
        index = re.match(r", index=(\d+)", op.attributes)
        return int(index[1]) if index and op.operands[0].opcode == "parameter" else None

    def number(op: Instruction) -> int | None:
        is_integer = op.opcode == "constant" and re.fullmatch(r"-?\d+", op.attributes)
        return int(op.attributes) if is_integer else None

    condition = re.findall(r"condition=%([\w.-]+)", loop.attributes)[0]
    if condition not in module:
        return None
    test = root(condition)
    compared, given = operation(test, "compare"), loop.operands[0]
    is_less = "direction=LT" in (root(test.called[0]) if test.called else test).attributes
    if not (compared and is_less and given.opcode == "tuple"):
        return None
    state = root(loop.called[0])
    if (counter := place(compared[0])) is None or state.opcode != "tuple":
        return None
    added, bound = operation(state.operands[counter], "add"), compared[1]
    if not added or place(added[0]) != counter:
        return None
    if (kept := place(bound)) is not None and place(_copied(state.operands[kept])) == kept:
        bound = _copied(given.operands[kept])  # The loop carries it along unchanged.
    start, stop, step = map(number, (_copied(given.operands[counter]), bound, added[1]))
    return None if start is None or stop is None or not step else len(range(start, stop, step))


def _copied(op: Instruction) -> Instruction:
    """The value that `op` is a copy of."""
    return _copied(op.operands[0]) if op.opcode in ("copy", "bitcast") else op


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


def groups_of(op: Instruction, devices: int) -> np.ndarray:
    """A collective's groups of devices, with a row for each. XLA has three notations.

    For a collective-permute, each row is a sender and its receiver.
    """
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", op.attributes):
        return np.array([_numbers(group) for group in listed[1].split("},")])
    if iota := re.search(r"replica_groups=" + _IOTA, op.attributes):
        return _iota(*iota.groups())
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{('.*?)\}", op.attributes):
        return _along_mesh_axes(*mesh.groups())
    return np.arange(devices)[None]


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _iota(shape: str, before: str, order: str | None) -> np.ndarray:
    """The numbers from 0 in the shape `before`, with their axes in `order`, and then in `shape`."""
    numbers = np.arange(math.prod(_numbers(before))).reshape(_numbers(before))
    return (numbers.transpose(_numbers(order)) if order else numbers).reshape(_numbers(shape) or -1)


def _along_mesh_axes(axes: str, device_ids: str, used: str) -> np.ndarray:
    """The groups that run along the `used` axes of a mesh, or along parts of them.

    `'a':(2)4` is the part of the axis "a" that has length 4, after a part of length 2.
    """
    lengths = {name: int(length) for name, length in re.findall(r"'(\w+)'=(\d+)", axes)}
    positions = np.arange(math.prod(lengths.values()))
    first = positions.copy()  # For each position, the first one of its group.
    for name, before, length in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", used):
        later = list(lengths.values())[list(lengths).index(name) :]
        length = int(length or lengths[name])
        stride = math.prod(later) // int(before or 1) // length
        first -= positions // stride % length * stride
    groups = np.argsort(first, kind="stable").reshape(len(np.unique(first)), -1)
    if ids := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", device_ids):
        return _iota("", *ids.groups())[groups]
    return np.array(_numbers(device_ids) or positions)[groups]
