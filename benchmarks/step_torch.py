"""The PyTorch variants of the step benchmark."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from benchmarks import models, worker
from benchmarks.torch_job import DEVICE, ON_GPU, join, version  # noqa: F401

built: dict[str, Any] = {}


class Total(torch.autograd.Function):
    """A sum over processes. PyTorch's SyncBatchNorm does not run on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x := x.clone())
        return x

    backward = forward


class Model(torch.nn.Module):
    def __init__(self, name: str, alone: bool) -> None:
        super().__init__()
        self.name, self.alone = name, alone
        self.params = torch.nn.ParameterList(map(torch.from_numpy, models.parameters(name)))
        self.flat = list(self.params)  # Indexing a ParameterList is slow.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        p = self.flat
        if self.name != "cnn":
            for w, b in zip(p[::2], p[1::2], strict=True):
                x = torch.addmm(b, x, w).tanh_()
            return x
        x = x.permute(0, 3, 1, 2)
        for kernel, scale, bias in (p[:3], p[3:6]):
            x = F.max_pool2d(F.conv2d(x, kernel.permute(3, 2, 0, 1), padding=2), 2)
            moments = torch.stack([x.mean((0, 2, 3)), (x * x).mean((0, 2, 3))])
            mean, square = moments if self.alone else Total.apply(moments) / dist.get_world_size()
            factor = (1 + scale) * torch.rsqrt(square - mean * mean + 1e-5)
            x = torch.addcmul(
                (bias - mean * factor)[:, None, None], x, factor[:, None, None]
            ).relu_()
        x = torch.addmm(p[7], x.permute(0, 2, 3, 1).flatten(1), p[6]).relu_()
        return torch.addmm(p[9], x, p[8])


def build(name: str, variant: str) -> list[np.ndarray]:
    """`variant` is "alone" or "DDP <bucket size> MB". Returns the parameters after three steps."""
    model = inner = Model(name, variant == "alone").to(DEVICE)
    if variant != "alone":
        model = DistributedDataParallel(
            inner,
            bucket_cap_mb=int(variant.split()[1]),
            gradient_as_bucket_view=True,
            static_graph=True,
        )
    optimizer = torch.optim.SGD(model.parameters(), models.RATE, models.MOMENTUM, fused=True)
    x, y = (torch.from_numpy(a).to(DEVICE) for a in models.rows(name, dist.get_rank()))
    built[variant] = model, optimizer, x, y.long()
    run(variant, 3)
    return [p.detach().cpu().numpy().copy() for p in inner.flat]


def run(variant: str, count: int) -> None:
    model, optimizer, x, y = built[variant]
    for _ in range(count):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    if ON_GPU:
        torch.cuda.synchronize()


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, variant), dist.barrier, count)
