"""The worker of the benchmark of losses: one model's loss, written in several ways."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.workloads import models, networks_jax
from dpjax._inspect import hlo

runners: dict[str, Callable[[int], object]] = {}


def step_for(model: str, variant: str) -> tuple[Any, Any]:
    """`variant` says how the loss ends, or whose BatchNorm it has."""

    def loss_fn(params: Any, batch: Any, ctx: dpjax.Context) -> Any:
        if variant == "Flax's BatchNorm":
            norm = networks_jax.batch_norm(nn.BatchNorm(False))
        else:
            norm = networks_jax.batch_norm(dpjax.linen.BatchNorm(False), mask=ctx.mask)
        losses, real = networks_jax.losses(model, norm, params, batch), batch[1] % 4 > 0
        if variant.startswith("weights"):
            return dpjax.Output(losses, real)
        if variant.startswith("token mean"):
            penalty = 1e-9 * (params[-1] ** 2).sum() if "penalty" in variant else 0
            return (losses * real).sum() / real.sum() + penalty
        return losses.mean()

    # For an earlier commit, at which this was not the default.
    options = {"global_batch": True} if variant == "Flax's BatchNorm" else {}
    return dpjax.make_train_step(loss_fn, networks_jax.optimizer(model), **options)


def build(model: str, variant: str) -> np.ndarray:
    """Compiles a variant, and returns how its first steps move the parameters."""
    batch = dpjax.shard(models.rows(model, dpjax.init().rank, jax.default_backend() != "cpu"))
    init, step = step_for(model, variant)
    held = [init(models.parameters(model))]
    runners[variant] = functools.partial(_run, step, held, batch)
    runners[variant](models.first_steps(model))
    return models.movement(model, [np.array(x) for x in held[0].params])


def _run(step: Any, held: list[dpjax.TrainState], batch: Any, count: int) -> None:
    for _ in range(count):
        held[0], _ = step(held[0], batch)
    jax.block_until_ready(held)


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(runners[variant], dpjax.host.barrier, count)


def _outline(model: str, variant: str, missing: int = 0) -> tuple[Any, Any, Any]:
    """A step, and the shapes of its state and of a global batch that lacks `missing` rows."""
    init, step = step_for(model, variant)
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in models.shapes(model)]
    batch = tuple(
        jax.ShapeDtypeStruct((jax.device_count() * len(x) - missing, *x.shape[1:]), x.dtype)
        for x in models.rows(model, 0, False)
    )
    return step, jax.eval_shape(init, params), batch


def collectives(model: str, variant: str) -> str:
    """Their number, and the bytes of their results."""
    init, step = step_for(model, variant)
    batch = dpjax.shard(models.rows(model, dpjax.init().rank, jax.default_backend() != "cpu"))
    text = step.lower(init(models.parameters(model)), batch).compile().as_text()
    found = hlo.collectives_of(hlo.parse(text))
    return f"{len(found)}, of {sum(x.nbytes for x in found):,} bytes"


def trace(model: str, variant: str) -> float:
    """Seconds to trace and lower the step, with JAX's caches empty."""
    step, state, batch = _outline(model, variant)
    jax.clear_caches()
    start = perf_counter()
    step.lower(state, batch)
    return perf_counter() - start


def recount(model: str, variant: str) -> float:
    """Seconds to check a traced step against another number of real rows."""
    step, state, batch = _outline(model, variant)
    step.lower(state, batch)
    short = _outline(model, variant, missing=1)[2]
    start = perf_counter()
    step.lower(state, short)
    return perf_counter() - start
