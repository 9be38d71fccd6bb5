"""The benchmark's networks in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.workloads import models

Params = Iterator[torch.Tensor]


class Total(torch.autograd.Function):
    """A sum over processes. PyTorch's SyncBatchNorm does not run on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x := x.clone())
        return x

    backward = forward


def dense(p: Params, x: torch.Tensor) -> torch.Tensor:
    weight = next(p)
    return torch.addmm(next(p), x, weight)


def conv(p: Params, x: torch.Tensor, stride: int = 1, groups: int = 1) -> torch.Tensor:
    kernel = next(p)
    return F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2, 1, groups)


def cnn(p: Params, x: torch.Tensor, alone: bool) -> torch.Tensor:
    for _ in range(2):
        x = F.max_pool2d(conv(p, x), 2)
        moments = torch.stack([x.mean((0, 2, 3)), (x * x).mean((0, 2, 3))])
        mean, square = moments if alone else Total.apply(moments) / dist.get_world_size()
        factor = (1 + next(p)) * torch.rsqrt(square - mean * mean + 1e-5)
        shift = next(p) - mean * factor
        x = torch.addcmul(shift[:, None, None], x, factor[:, None, None]).relu_()
    return dense(p, dense(p, x.permute(0, 2, 3, 1).flatten(1)).relu_())


def resnext(p: Params, x: torch.Tensor) -> torch.Tensor:
    def layer(x: torch.Tensor, stride: int = 1, groups: int = 1) -> torch.Tensor:
        return F.batch_norm(conv(p, x, stride, groups), None, None, 1 + next(p), next(p), True)

    for stride in (2, 1, 1):
        x = layer(x, stride).relu_()
    x = F.max_pool2d(x, 3, 2, 1)
    for channels, width, stride in models.blocks():
        y = layer(layer(layer(x).relu_(), stride, models.GROUPS).relu_())
        y = y * dense(p, dense(p, y.mean((2, 3))).relu_()).sigmoid_()[:, :, None, None]
        x = (y + (x if channels == 2 * width else layer(x, stride))).relu_()
    return dense(p, x.mean((2, 3)))


def gpt(p: Params, tokens: torch.Tensor, size: models.GPT) -> torch.Tensor:
    def norm(x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, (size.width,), 1 + next(p), next(p))

    table = next(p)
    x = (F.embedding(tokens, table) + next(p)).flatten(0, 1)
    for _ in range(size.layers):
        qkv = dense(p, norm(x)).view(*tokens.shape, 3, size.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + dense(p, mixed.transpose(1, 2).reshape(x.shape))
        x = x + dense(p, F.gelu(dense(p, norm(x)), approximate="tanh"))
    return norm(x) @ (table.T if size.tied else next(p))


class Model(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.alone = name, False
        given = map(torch.from_numpy, models.parameters(name))
        # Kernels are stored as PyTorch likes them.
        self.params = torch.nn.ParameterList(
            x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
            if x.ndim == 4
            else x
            for x in given
        )
        self.flat = list(self.params)  # Indexing a ParameterList is slow.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        p = iter(self.flat)
        if self.name == "cnn":
            return cnn(p, x.permute(0, 3, 1, 2), self.alone)
        if self.name == "resnext":
            return resnext(p, x.permute(0, 3, 1, 2))
        if self.name in models.GPTS:
            size = models.GPTS[self.name]
            return gpt((w.bfloat16() for w in p) if size.half else p, x, size).float()
        for _ in self.flat[::2]:
            x = dense(p, x).tanh_()
        return x
