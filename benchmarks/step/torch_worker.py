"""The PyTorch variants of the step benchmark."""

import functools
import gc
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import worker
from benchmarks.harness.torch_job import DEVICE, ON_GPU, join, version  # noqa: F401
from benchmarks.workloads import models
from benchmarks.workloads.networks_torch import Model

built: dict[str, Any] = {}


def build(name: str, variant: str) -> np.ndarray:
    """`variant` is "alone" or "DDP <bucket size> MB". The result is like `jax_worker.build`'s."""
    model = inner = Model(name).to(DEVICE)
    inner.alone = variant == "alone"
    if variant != "alone":
        model = DistributedDataParallel(
            inner,
            bucket_cap_mb=int(variant.split()[1]),
            gradient_as_bucket_view=True,
            static_graph=True,
        )
    if name in models.WITH_ADAM:
        adam = {"lr": models.ADAM_RATE, "eps": models.ADAM_EPSILON}
        optimizer = torch.optim.Adam(model.parameters(), **adam, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), models.RATE, models.MOMENTUM, fused=True)
    x, y = (torch.from_numpy(a).to(DEVICE) for a in models.rows(name, dist.get_rank(), ON_GPU))
    built[variant] = model, optimizer, x, y.long().ravel()
    run(variant, models.first_steps(name))
    params = [p.permute(2, 3, 1, 0) if p.ndim == 4 else p for p in inner.flat]
    return models.movement(name, [p.detach().cpu().numpy() for p in params])


def forget() -> None:
    built.clear()
    gc.collect()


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
