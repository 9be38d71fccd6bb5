"""A roofline model of one kernel on a GPU.

A kernel takes a fixed launch time, plus the longer of its arithmetic and its memory traffic. Only
matrix products, convolutions and fused attention count as arithmetic. The rates are assumed
shares of the card's published peaks.
"""

import collections
import math
import re

from dpjax._core.cards import Card
from dpjax._inspect.hlo import Instruction, Module

LAUNCH_SECONDS = 2e-6
# What large kernels sustain on an H100: 600 TFLOP/s and 2.6 TB/s.
_SHARE_OF_FLOPS, _SHARE_OF_BANDWIDTH = 600 / 989, 2.6 / 3.35
_ATTENTION_SHARE = 0.75
"""Fused attention's rate against that of a plain product. It also computes a softmax."""
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"after-all", "add-dependency", "partition-id", "replica-id"}
_SLICES = ("slice", "dynamic-slice", "gather")
# These write in place into their first operand. The value is the position of what they write.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}


def kernel_seconds(op: Instruction, module: Module, card: Card) -> float:
    if op.opcode in _FREE or op.opcode.endswith("-done"):
        return 0.0
    computing = _arithmetic(op, module) / (_SHARE_OF_FLOPS * card.flops)
    moving = _traffic(op, module) / (_SHARE_OF_BANDWIDTH * card.memory_bandwidth)
    return LAUNCH_SECONDS + max(computing, moving)


def _arithmetic(op: Instruction, module: Module) -> float:
    """The 16-bit FLOPs that take as long as the instruction's arithmetic, with what it calls."""
    inner = sum(_arithmetic(x, module) for name in op.called for x in module[name])
    if not (count := flops(op)):
        return inner
    # TF32 has half the rate of 16 bits, and FP8 twice.
    bits = 16 if "bf16_bf16" in op.attributes else op.operands[0].results[0].bits
    return count * bits / 16 / (_ATTENTION_SHARE if is_attention(op) else 1)


def is_attention(op: Instruction) -> bool:
    return "__cudnn$fmha" in op.attributes


def _attention_flops(op: Instruction) -> int:
    """Two products of queries by keys by channels, and five on the way back.

    The kernel skips the scores that a causal mask or a sliding window hides.
    """
    scores = re.search(r'intermediate_tensor_shape.*?"dimensions": ?\[(.*?)\]', op.attributes)
    assert scores
    rows, heads, queries, keys = map(int, re.findall(r"\d+", scores[1]))
    seen = keys / 2 if re.search(r'"mask_type": ?"\w*CAUSAL', op.attributes) else keys
    if window := re.search(r'"sliding_window_length": ?"?([1-9]\d*)', op.attributes):
        width = min(keys, int(window[1]))
        seen = width - width**2 / (2 * keys)  # The first queries have fewer keys before them.
    products = 5 if "Backward" in op.attributes else 2
    return int(2 * products * rows * heads * queries * seen * op.operands[0].results[0].shape[-1])


def flops(op: Instruction) -> int:
    """The FLOPs of a matrix product, a convolution or fused attention. Other kernels have none."""
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0
    if is_attention(op):
        return _attention_flops(op)
    left, right, out = (x.results[0].shape if x.results else () for x in (*op.operands[:2], op))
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


def total_flops(module: Module, computation: str = "ENTRY") -> int:
    """The FLOPs of a computation with all that it calls. Of branches, the largest counts."""

    def one(op: Instruction) -> int:
        called = () if op.opcode.endswith("-done") else op.called
        inner = max((total_flops(module, name) for name in called), default=0)
        return flops(op) + inner * (1 if op.trips is None else op.trips)

    return sum(map(one, module[computation]))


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
