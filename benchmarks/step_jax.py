"""The JAX variants of the step benchmark."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dpjax
from benchmarks import models, worker
from benchmarks.jax_job import join, version  # noqa: F401
from benchmarks.worker import memory  # noqa: F401

OPTIMIZER = optax.sgd(models.RATE, models.MOMENTUM)
built: dict[str, list[Any]] = {}


def losses(model: str, norm: nn.Module, params: list[jax.Array], batch: Any, **mask: Any) -> Any:
    x, y = batch
    if model == "cnn":  # The example's network, less dropout, whose masks the peers cannot share.
        for kernel, scale, bias in (params[:3], params[3:6]):
            x = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            variables = {"params": {"scale": 1 + scale, "bias": bias}}
            x, _ = norm.apply(
                variables, nn.max_pool(x, (2, 2), (2, 2)), mutable="batch_stats", **mask
            )
            x = nn.relu(x)
        x = nn.relu(x.reshape(len(x), -1) @ params[6] + params[7]) @ params[8] + params[9]
    else:
        for w, b in zip(params[::2], params[1::2], strict=True):
            x = jnp.tanh(x @ w + b)
    return optax.softmax_cross_entropy_with_integer_labels(x, y)


def plain(model: str, variant: str) -> Callable[..., Any]:
    mesh = dpjax.init().mesh
    norm = nn.BatchNorm(False, axis_name="data" if variant == "pmean" else None)

    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: losses(model, norm, p, batch).mean())(params)
        if variant == "pmean":
            loss, grads = jax.lax.pmean((loss, grads), "data")
        updates, opt_state = OPTIMIZER.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    if variant != "jit":
        specs = (P(), P("data"))
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return jax.jit(step, donate_argnums=0, out_shardings=NamedSharding(mesh, P()))


def build(model: str, variant: str, options: dict[str, Any] | None = None) -> list[np.ndarray]:
    """Compiles a variant, and returns its parameters after three steps."""
    world = dpjax.init()
    batch = dpjax.shard(models.rows(model, world.rank))
    params = models.parameters(model)
    if variant.startswith("dpjax"):
        norm = dpjax.linen.BatchNorm(False)
        init, step = dpjax.make_train_step(
            lambda p, b, ctx: losses(model, norm, p, b, mask=ctx.mask), OPTIMIZER, **options or {}
        )
        state = init(params)
    else:
        step, batch = plain(model, variant), batch.data
        start = jax.jit(
            lambda p: (p, OPTIMIZER.init(p)), out_shardings=NamedSharding(world.mesh, P())
        )
        state = start(params)
    built[variant] = [step, state, batch]
    run(variant, 3)
    state = built[variant][1]
    return [np.array(x) for x in (state.params if variant.startswith("dpjax") else state[0])]


def run(variant: str, count: int) -> None:
    step, state, batch = built[variant]
    for _ in range(count):
        state, loss = step(state, batch)
    built[variant][1] = jax.block_until_ready((state, loss))[0]


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, variant), dpjax.host.barrier, count)


def peak(variant: str) -> float:
    """The compiled step's arguments, results and temporaries, in MB."""
    step, state, batch = built[variant]
    m = step.lower(state, batch).compile().memory_analysis()
    sizes = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
    return (sizes - m.alias_size_in_bytes) / 1e6
