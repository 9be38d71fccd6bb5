"""Joining a PyTorch job in a benchmark worker."""

import os

import torch
import torch.distributed as dist

ON_GPU = torch.cuda.is_available() and os.environ.get("JAX_PLATFORMS") != "cpu"
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if ON_GPU else "cpu")


def join() -> int:
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo")
    return dist.get_rank()


def version() -> str:
    return f"torch {torch.__version__}"
