"""The benchmark's networks in JAX, and their hand-written data-parallel steps."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dpjax
from benchmarks.workloads import models

Params = Iterator[jax.Array]
Norm = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def optimizer(model: str) -> optax.GradientTransformation:
    if model in models.WITH_ADAM:
        return optax.adam(models.ADAM_RATE, eps=models.ADAM_EPSILON)
    return optax.sgd(models.RATE, models.MOMENTUM)


def batch_norm(module: nn.Module, **mask: Any) -> Norm:
    def apply(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        variables = {"params": {"scale": 1 + scale, "bias": bias}}
        return module.apply(variables, x, mutable="batch_stats", **mask)[0]

    return apply


def dense(p: Params, x: jax.Array) -> jax.Array:
    return x @ next(p) + next(p)


def conv(p: Params, x: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
    kernel, names = next(p), ("NHWC", "HWIO", "NHWC")
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, None, None, names, groups
    )


def conv_by_products(p: Params, x: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
    """`conv` for the CPU, where XLA takes 100 times as long over a grouped one's gradient."""
    kernel, length = next(p), x.shape[1]
    size, edge = len(kernel), (len(kernel) // 2,) * 2
    x = jnp.pad(x, ((0, 0), edge, edge, (0, 0)))
    corners = itertools.product(range(size), repeat=2)
    x = jnp.stack([x[:, i : i + length : stride, j : j + length : stride] for i, j in corners], 3)
    kernel = kernel.reshape(size * size, kernel.shape[2], groups, -1)
    x = jnp.einsum("bhwkgi,kigo->bhwgo", x.reshape(*x.shape[:4], groups, -1), kernel)
    return x.reshape(*x.shape[:3], -1)


def cnn(p: Params, x: jax.Array, norm: Norm) -> jax.Array:
    """The example's network, less dropout, whose masks the peers cannot share."""
    for _ in range(2):
        x = nn.relu(norm(nn.max_pool(conv(p, x), (2, 2), (2, 2)), next(p), next(p)))
    return dense(p, nn.relu(dense(p, x.reshape(len(x), -1))))


def resnext(p: Params, x: jax.Array) -> jax.Array:
    """SE-ResNeXt-152, less dropout. Each device has its own batch statistics."""
    norm = batch_norm(nn.BatchNorm(False))
    convolve = conv if x.shape[1] == models.GPU_IMAGE else conv_by_products

    def layer(x: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
        return norm(convolve(p, x, stride, groups), next(p), next(p))

    for stride in (2, 1, 1):
        x = nn.relu(layer(x, stride))
    x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    for channels, width, stride in models.blocks():
        y = layer(nn.relu(layer(nn.relu(layer(x)), stride, models.GROUPS)))
        y *= nn.sigmoid(dense(p, nn.relu(dense(p, y.mean((1, 2))))))[:, None, None]
        x = nn.relu(y + (x if channels == 2 * width else layer(x, stride)))
    return dense(p, x.mean((1, 2)))


def gpt(p: Params, tokens: jax.Array, size: models.GPT) -> jax.Array:
    def norm(p: Params, x: jax.Array) -> jax.Array:
        return nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * (1 + next(p)) + next(p)

    def cast(params: Iterable[jax.Array]) -> Params:
        return (x.astype(jnp.bfloat16) if size.half else x for x in params)

    def layer(x: jax.Array, params: list[jax.Array]) -> tuple[jax.Array, None]:
        p = cast(params)
        qkv = dense(p, norm(p, x)).reshape(*tokens.shape, 3, size.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += dense(p, mixed.reshape(x.shape))
        return x + dense(p, nn.gelu(dense(p, norm(p, x)))), None

    table, positions = cast([next(p), next(p)])
    x = table[tokens] + positions
    for _ in range(1 if size.scanned else size.layers):
        params = list(itertools.islice(p, models.LEAVES_PER_LAYER))
        x, _ = jax.lax.scan(layer, x, params) if size.scanned else layer(x, params)
    p = cast(p)
    return (norm(p, x) @ (table.T if size.tied else next(p))).astype(jnp.float32)


def losses(model: str, norm: Norm, params: list[jax.Array], batch: Any) -> jax.Array:
    p, (x, y) = iter(params), batch
    if model == "cnn":
        x = cnn(p, x, norm)
    elif model == "resnext":
        x = resnext(p, x)
    elif model in models.GPTS:
        x = gpt(p, x, models.GPTS[model])
    else:
        for _ in params[::2]:
            x = jnp.tanh(dense(p, x))
    return optax.softmax_cross_entropy_with_integer_labels(x, y)


def ours(model: str, update: Any = None, **options: Any) -> tuple[Any, Any]:
    def loss_fn(params: Any, batch: Any, ctx: dpjax.Context) -> jax.Array:
        norm = batch_norm(dpjax.linen.BatchNorm(False), mask=ctx.mask)
        return losses(model, norm, params, batch)

    if model == "resnext":  # As in its peers, each device has its own batch statistics.
        options["global_batch"] = False
    return dpjax.make_train_step(loss_fn, update or optimizer(model), **options)


def plain(
    model: str, variant: str, mesh: Mesh, options: dict[str, Any] | None = None, update: Any = None
) -> Any:
    """`variant` is "pmean" under `shard_map`, "jit" on sharded inputs, or "no communication".

    `update` is an optimizer to use in place of the model's own.
    """
    norm = batch_norm(nn.BatchNorm(False, axis_name="data" if variant == "pmean" else None))

    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: losses(model, norm, p, batch).mean())(params)
        if variant == "pmean":
            loss, grads = jax.lax.pmean((loss, grads), "data")
        updates, opt_state = (update or optimizer(model)).update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
    whole = NamedSharding(mesh, P())
    return jax.jit(
        step if variant == "jit" else jax.shard_map(step, mesh=mesh, **specs),
        in_shardings=(whole, NamedSharding(mesh, P("data"))),
        out_shardings=whole,
        donate_argnums=0,
        compiler_options=options,
    )
