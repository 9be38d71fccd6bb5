"""What `explain` gives for the post-training example with Llama 3.1 8B, on eight H100s.

It needs no GPU and no weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import dpjax
from benchmarks.harness import driver
from examples.post_training import Llama

GPUS, LAYERS, WIDTH, HIDDEN, KEYS, VOCABULARY = 8, 32, 4096, 14336, 1024, 128_256
CONFIG = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500_000}
CONTEXT, GROUP, SAMPLE = 4096, 8, 512


def weights(dtype: Any) -> dict[str, Any]:
    layer = dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (WIDTH, WIDTH))
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (KEYS, WIDTH))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (HIDDEN, WIDTH))
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    table = jnp.zeros((VOCABULARY, WIDTH), dtype)
    return {
        "layers": {name: jnp.zeros((LAYERS, *shape), dtype) for name, shape in layer.items()},
        "model.embed_tokens.weight": table,
        "model.norm.weight": jnp.zeros(WIDTH, dtype),
        "lm_head.weight": table,
    }


def rows(*shape: int) -> dict[str, jax.ShapeDtypeStruct]:
    dtypes = {"tokens": jnp.int32, "segments": jnp.int32, "is_answer": bool}
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}


def explained(loss_fn: Any, batch: Any, **dtypes: Any) -> dict[str, Any]:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-5))
    init, step = dpjax.make_train_step(loss_fn, optimizer, shard_params=True, trainable="policy")
    state = jax.eval_shape(lambda: init({name: weights(x) for name, x in dtypes.items()}))
    explanation = step.explain(state, batch, gpus=GPUS)
    print(explanation)
    return {
        "Fits": explanation.fits,
        "Peak memory, GiB": explanation.peak_bytes / 2**30,
        "Modelled step, s": explanation.seconds,
        "Chosen": str(explanation.choices),
    }


def main() -> None:
    args, model = driver.arguments(__doc__).parse_args(), Llama(CONFIG, jnp.bfloat16, "cudnn")
    rewards = jax.ShapeDtypeStruct((GPUS, GROUP), jnp.float32)
    groups = {"samples": rows(GPUS, GROUP, SAMPLE), "reward": rewards}
    table = {
        "Tuning": explained(model.tuning_loss, rows(GPUS, CONTEXT), policy=jnp.float32),
        "GRPO": explained(model.grpo_loss, groups, policy=jnp.float32, reference=jnp.bfloat16),
    }
    driver.report("pretrained.llama", args.out, {"Llama 3.1 8B on eight H100s": table})


if __name__ == "__main__":
    main()
