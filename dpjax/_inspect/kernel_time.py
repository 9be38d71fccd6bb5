"""A roofline model of one kernel on an H100.

A kernel takes a fixed launch time, plus the longer of its arithmetic and its memory traffic. Only
matrix products, convolutions and fused attention count as arithmetic. The rates are what large
kernels sustain, which is below the card's published peaks.
"""

import collections
import math
import re

from dpjax._inspect.hlo import Instruction, Module

LAUNCH_SECONDS = 2e-6
FLOPS = 600e12  # With 16-bit operands. TF32 has half of that, and FP8 twice.
MEMORY_BANDWIDTH = 2.6e12
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"after-all", "add-dependency", "partition-id", "replica-id"}
_SLICES = ("slice", "dynamic-slice", "gather")
# These write in place into their first operand. The value is the position of what they write.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}


def kernel_seconds(op: Instruction, module: Module) -> float:
    if op.opcode in _FREE or op.opcode.endswith("-done"):
        return 0.0
    return LAUNCH_SECONDS + max(_arithmetic(op, module), _traffic(op, module) / MEMORY_BANDWIDTH)


def _arithmetic(op: Instruction, module: Module) -> float:
    """The seconds that the instruction's arithmetic takes, with that of what it calls."""
    inner = sum(_arithmetic(x, module) for name in op.called for x in module[name])
    if not (flops := _flops(op)):
        return inner
    bits = 16 if "bf16_bf16" in op.attributes else op.operands[0].results[0].bits
    return flops / FLOPS * bits / 16


def _flops(op: Instruction) -> int:
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0
    left, right, out = (x.results[0].shape if x.results else () for x in (*op.operands[:2], op))
    if "__cudnn$fmha" in op.attributes:
        # Two products of queries by keys by channels, and five on the way back. The keys' sequence
        # is axis 1 or 2, and is taken to be longer than the number of heads.
        products = 5 if "Backward" in op.attributes else 2
        return 2 * products * math.prod(left) * max(right[1:3])
    if summed := re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d",]*)', op.attributes):
        return 2 * math.prod(out) * math.prod(left[int(d)] for d in re.findall(r"\d+", summed[1]))
    if labels := re.search(r"dim_labels=\w+_(\w+)->", op.attributes):
        # cuDNN's backward convolutions keep the forward one's labels, and cost as much as it does.
        if "BackwardFilter" in op.attributes:
            right, out = out, right
        elif "BackwardInput" in op.attributes:
            out = left
        return 2 * math.prod(out) * math.prod(right) // right[labels[1].index("o")]
    return 0


def _traffic(op: Instruction, module: Module) -> int:
    """The bytes that the kernel reads and writes.

    Of a stack that is sliced or updated in place, only the slice counts.
    """
    inside = module[op.called[0]] if op.called else [op]
    if len(inside) > 1 and inside[-1].called and all(x.opcode == "parameter" for x in inside[:-1]):
        return _traffic(inside[-1], module)  # An asynchronous wrapper.
    users = collections.defaultdict(list)
    for user in inside:
        for position, operand in enumerate(user.operands if user.opcode != "bitcast" else ()):
            users[_viewed(operand).name].append((user, position))

    def read(x: Instruction) -> int:
        own = users[_viewed(x).name]
        if not all(user.opcode in (*_SLICES, *_UPDATES) and not place for user, place in own):
            return x.nbytes
        return min(x.nbytes, sum(user.nbytes for user, _ in own if user.opcode in _SLICES))

    given = [x for x in inside if x.opcode == "parameter"] if op.called else op.operands
    return sum(map(read, given)) + _written(inside[-1])


def _written(op: Instruction) -> int:
    op = _viewed(op)
    if op.opcode == "tuple":
        return sum(map(_written, op.operands))
    if op.opcode == "custom-call" and len(op.results) > 1:
        return op.nbytes - op.results[-1].nbytes  # The last is scratch space.
    return op.operands[_UPDATES[op.opcode]].nbytes if op.opcode in _UPDATES else op.nbytes


def _viewed(op: Instruction) -> Instruction:
    """The array that `op` is a view of."""
    return _viewed(op.operands[0]) if op.opcode == "bitcast" else op
