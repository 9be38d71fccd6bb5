"""PyTorch's FSDP2. The model is one unit, gathered once a step: on one host nothing overlaps."""

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.harness.torch_job import DEVICE, ON_GPU, join, version  # noqa: F401
from benchmarks.step.torch_worker import built, run, time  # noqa: F401
from benchmarks.workloads import models
from benchmarks.workloads.networks_torch import Model


class Gathered(Model):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.flat = list(self.params)  # FSDP puts the whole parameters in place for each call.
        return super().forward(x)


def build(name: str, variant: str) -> np.ndarray:
    model, mesh = Gathered(name).to(DEVICE), init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    # The fused SGD has no rule for sharded tensors.
    optimizer = torch.optim.SGD(model.parameters(), models.RATE, models.MOMENTUM, foreach=True)
    x, y = (torch.from_numpy(a).to(DEVICE) for a in models.rows(name, dist.get_rank(), ON_GPU))
    built[variant] = model, optimizer, x, y.long().ravel()
    run(variant, models.first_steps(name))
    whole = [p.full_tensor().detach().cpu().numpy() for p in model.parameters()]
    return models.movement(name, whole)
