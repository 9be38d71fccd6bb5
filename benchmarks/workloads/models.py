"""The benchmark's parameters and data, in NumPy so that JAX and PyTorch start alike."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
RATE, MOMENTUM = 0.01, 0.9
ADAM_RATE, ADAM_EPSILON = 1e-4, 1e-3
WIDTHS = {"deep": [64] * 101, "wide": [1280] * 7}
GROUPS, GPU_IMAGE = 64, 224
LEAVES_PER_LAYER = 12


class GPT(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    tied: bool
    half: bool = False
    """Whether it computes in bfloat16, from float32 parameters."""
    scanned: bool = False


GPTS = {
    "gpt": GPT(6, 256, 4, 1024, 128, tied=False),
    "gpt-2": GPT(12, 768, 12, 50304, 1024, tied=True, half=True),
    "decoder": GPT(12, 768, 12, 32768, 1024, tied=False, half=True),
    "scanned": GPT(12, 768, 12, 32768, 1024, tied=False, half=True, scanned=True),
}
WITH_ADAM = ("gpt-2", "decoder", "scanned", "resnext")


def blocks() -> Iterator[tuple[int, int, int]]:
    """SE-ResNeXt-152's blocks: the channels that enter, the inner width, and the stride."""
    channels = 128
    for count, width in zip((3, 8, 36, 3), (128, 256, 512, 1024), strict=True):
        for number in range(count):
            yield channels, width, 2 if number == 0 and width > 128 else 1
            channels = 2 * width


def shapes(model: str) -> list[Shape]:
    """In the order that the network uses them. A norm has a scale less one, and a bias."""

    def dense(*widths: int) -> list[Shape]:
        return [s for a, b in itertools.pairwise(widths) for s in ((a, b), (b,))]

    def conv(size: int, inputs: int, outputs: int) -> list[Shape]:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    if model == "cnn":
        return conv(5, 1, 16) + conv(5, 16, 32) + dense(7 * 7 * 32, 128, 10)
    if model in GPTS:
        layers, d, _, vocabulary, length, tied, _, scanned = GPTS[model]
        norm: list[Shape] = [(d,), (d,)]
        layer = norm + dense(d, 3 * d) + dense(d, d) + norm + dense(d, 4 * d, d)
        head = [] if tied else [(d, vocabulary)]
        body = [(layers, *shape) for shape in layer] if scanned else layer * layers
        return [(vocabulary, d), (length, d), *body, *norm, *head]
    if model == "resnext":
        found = conv(3, 3, 64) + conv(3, 64, 64) + conv(3, 64, 128)
        for channels, f, stride in blocks():
            found += conv(1, channels, f) + conv(3, f // GROUPS, 2 * f) + conv(1, 2 * f, 2 * f)
            found += dense(2 * f, f // 8, 2 * f)
            if channels != 2 * f:
                found += conv(3 if stride == 2 else 1, channels, 2 * f)
        return found + dense(2048, 1000)
    return dense(*WIDTHS[model])


def parameters(model: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal(s, np.float32) / float(np.sqrt(np.prod(s[:-1]) if s[1:] else 100))
        for s in shapes(model)
    ]


def first_steps(model: str) -> int:
    """After which the variants are compared. The deepest network amplifies rounding."""
    return 1 if model == "resnext" else 3


def movement(model: str, params: Sequence[np.ndarray]) -> np.ndarray:
    """How far a sample of each leaf has moved."""
    pairs = zip(params, parameters(model), strict=True)
    return np.concatenate([new.ravel()[:4096] - old.ravel()[:4096] for new, old in pairs])


def megabytes(model: str) -> float:
    return 4e-6 * sum(float(np.prod(shape)) for shape in shapes(model))


def rows(model: str, rank: int, gpu: bool) -> tuple[np.ndarray, np.ndarray]:
    """One device's inputs and labels."""
    rng = np.random.default_rng([1, rank])
    if model in GPTS:
        gpt = GPTS[model]
        tokens = np.int32(rng.integers(gpt.vocabulary, size=(8 if gpu else 4, gpt.length + 1)))
        return tokens[:, :-1], tokens[:, 1:]
    if model == "resnext":
        shape: Shape = (16, GPU_IMAGE, GPU_IMAGE, 3) if gpu else (4, 64, 64, 3)
    else:
        shape = (32, 28, 28, 1) if model == "cnn" else (32, WIDTHS[model][0])
    return np.float32(rng.normal(size=shape)), np.int32(rng.integers(10, size=shape[0]))
