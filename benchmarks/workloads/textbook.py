"""Models written the obvious way, with no `jax.checkpoint` and no tiles.

Each function returns a loss, the shapes of its parameters, and those of one device's batch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import dpjax
from benchmarks.workloads import large_decoders
from benchmarks.workloads.large_decoders import Decoder

HALF = jnp.bfloat16
VOCABULARY = 128_256
LLAMA_8B = Decoder(32, 4096, 14336, 8, fused=True)
LLAMA_1_6B = Decoder(24, 2048, 5632, 8, fused=True)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Workload(NamedTuple):
    loss: Callable[..., jax.Array]
    params: Any
    rows: tuple[jax.ShapeDtypeStruct, ...]


def decoder(
    model: Decoder, tokens: int, around: Callable[[Any], Any] = lambda fn: fn, tile: int = 0
) -> Workload:
    """To tune it by hand, `around` wraps each layer, and the loss takes `tile` tokens at a time."""
    params = large_decoders.shapes(model, VOCABULARY)

    def loss(params: Any, batch: Any) -> jax.Array:
        layer = around(functools.partial(large_decoders.layer, fused=model.fused))
        x = jax.lax.scan(layer, params["table"].astype(HALF)[batch[0]], params["layers"])[0]
        x, head = large_decoders.norm(x, params["norm"]), params["head"].astype(HALF)

        def losses(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            return cross_entropy((pair[0] @ head).astype(jnp.float32), pair[1])

        def in_tiles(x: jax.Array) -> jax.Array:
            return x.reshape(len(x), -1, tile, *x.shape[2:]).swapaxes(0, 1)

        if tile:
            return jax.lax.map(jax.checkpoint(losses), (in_tiles(x), in_tiles(batch[1]))).mean()
        return losses((x, batch[1])).mean()

    return Workload(loss, params, (jax.ShapeDtypeStruct((1, tokens), jnp.int32),) * 2)


def vit(rows: int = 256, layers: int = 12, width: int = 768) -> Workload:
    """ViT-B/16 in Linen, with its layers in a Python loop."""
    import flax.linen as nn

    class ViT(nn.Module):
        @nn.compact
        def __call__(self, images: jax.Array) -> jax.Array:
            x = nn.Conv(width, (16, 16), 16, dtype=HALF)(images).reshape(len(images), -1, width)
            x += self.param("positions", nn.initializers.normal(), x.shape[1:]).astype(HALF)
            for _ in range(layers):
                x += nn.MultiHeadAttention(width // 64, dtype=HALF)(nn.LayerNorm(dtype=HALF)(x))
                h = nn.Dense(4 * width, dtype=HALF)(nn.LayerNorm(dtype=HALF)(x))
                x += nn.Dense(width, dtype=HALF)(nn.gelu(h))
            return nn.Dense(1000)(nn.LayerNorm()(x).mean(1))

    images = jax.ShapeDtypeStruct((rows, 224, 224, 3), HALF)
    return Workload(
        lambda params, batch: cross_entropy(ViT().apply(params, batch[0]), batch[1]).mean(),
        jax.eval_shape(ViT().init, jax.random.key(0), images),
        (images, jax.ShapeDtypeStruct((rows,), jnp.int32)),
    )


def unet(rows: int = 32, width: int = 128) -> Workload:
    """A denoising U-Net in Linen, with four levels of residual blocks, on 256 x 256 pixels."""
    import flax.linen as nn

    def block(x: jax.Array, features: int) -> jax.Array:
        h = x
        for _ in range(2):
            h = nn.Conv(features, (3, 3), dtype=HALF)(nn.silu(nn.GroupNorm(dtype=HALF)(h)))
        return h + (x if x.shape == h.shape else nn.Dense(features, dtype=HALF)(x))

    class UNet(nn.Module):
        @nn.compact
        def __call__(self, images: jax.Array) -> jax.Array:
            x, skips = nn.Conv(width, (3, 3), dtype=HALF)(images), []
            for features in (width, width, 2 * width, 4 * width):
                skips.append(block(block(x, features), features))
                x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
            for skip in reversed(skips):
                x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
                x = block(block(x, skip.shape[-1]), skip.shape[-1])
            return nn.Conv(3, (3, 3), dtype=HALF)(x).astype(jnp.float32)

    images = jax.ShapeDtypeStruct((rows, 256, 256, 3), HALF)
    return Workload(
        lambda params, batch: ((UNet().apply(params, batch[0]) - batch[1]) ** 2).mean(),
        jax.eval_shape(UNet().init, jax.random.key(0), images),
        (images, images),
    )


def nnx_decoder(rows: int = 16) -> Workload:
    """The language-model example at the size of GPT-2 small. Its layers are unrolled."""
    import argparse

    from flax import nnx

    from examples.language_model import GPT, token_mean

    sizes = argparse.Namespace(layers=12, width=768, heads=12, context=1024, dtype="bfloat16")
    model = nnx.eval_shape(lambda: GPT(50_304, sizes, nnx.Rngs(0)))
    loss, params, _ = dpjax.nnx.split(model, token_mean)
    tokens = jax.ShapeDtypeStruct((rows, sizes.context), jnp.int32)
    batch: Any = {"tokens": tokens, "next": tokens, "real": tokens.update(dtype=bool)}
    return Workload(loss, params, batch)
