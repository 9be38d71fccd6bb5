"""Post-trains a Llama from its safetensors: supervised tuning, then GRPO, then an export.

    dpjax run -n 2 examples/post_training.py --checkpoint-dir runs/max --output tuned

The task is to complete "max(47,82)=". The demonstrations name either number at random, so they
teach only the form of an answer. The reward then teaches which number is right. The default model
is Hugging Face's SmolLM2, under Apache-2.0.
"""

import argparse
import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer

import dpjax

Arrays = dict[str, Any]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 4
KL_WEIGHT = 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class Llama:
    """Products are taken in `dtype`. Weights, residuals and logits are float32."""

    config: Arrays
    dtype: Any = jnp.float32
    attention: Any = "xla"

    def __call__(
        self, params: Arrays, tokens: Any, segments: Any, cache: Any = None, at: Any = 0
    ) -> Any:
        """The logits, and the `cache` with the keys and values of `tokens` from position `at` on.

        A token sees only its own segment. Rotary attention depends on distances alone, so neither
        packing nor padding on the left needs positions of its own.
        """
        positions = at + jnp.arange(tokens.shape[1])
        own = jax.lax.dynamic_slice_in_dim(segments, at, tokens.shape[1], axis=1)
        is_past = jnp.arange(segments.shape[1]) <= positions[:, None]
        visible = (is_past & (own[:, :, None] == segments[:, None]))[:, None]

        def layer(x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            w, cached = inputs
            h = self.norm(x, w["input_layernorm"])
            heads = (*x.shape[:2], -1, self.head_width)
            q, k, v = (self.linear(h, w[f"self_attn.{n}_proj"]).reshape(heads) for n in "qkv")
            q, k = self.rotated(q, positions), self.rotated(k, positions)
            if cached is not None:
                cached = jax.lax.dynamic_update_slice_in_dim(cached, jnp.stack([k, v]), at, axis=2)
                k, v = cached
            kernel = self.attention if cached is None else "xla"
            h = jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=kernel)
            x += self.linear(h.reshape(*x.shape[:2], -1), w["self_attn.o_proj"])
            h = self.norm(x, w["post_attention_layernorm"])
            gate, up = (self.linear(h, w[f"mlp.{name}_proj"]) for name in ("gate", "up"))
            return x + self.linear(jax.nn.silu(gate) * up, w["mlp.down_proj"]), cached

        table = params["model.embed_tokens.weight"]
        x = table[tokens].astype(self.dtype).astype(jnp.float32)
        x, cache = jax.lax.scan(layer, x, (params["layers"], cache))
        x, head = self.norm(x, params["model.norm.weight"]), params.get("lm_head.weight", table)
        return jnp.matmul(x, head.astype(self.dtype).T, preferred_element_type=jnp.float32), cache

    @property
    def head_width(self) -> int:
        config = self.config
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def linear(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return x @ weight.astype(self.dtype).T

    def norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return (x * weight.astype(self.dtype)).astype(self.dtype)

    def rotated(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        base = rope.get("rope_theta", self.config.get("rope_theta", 10_000))
        rates = base ** -(np.arange(0, self.head_width, 2) / self.head_width)
        if rope.get("rope_type") == "llama3":  # Llama 3.1 slows its long waves down.
            turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            rates *= np.interp(turns, band, (1 / rope["factor"], 1))
        elif rope.get("rope_type", rope.get("type", "default")) != "default":
            raise SystemExit(f"this model has rotary embeddings that the example lacks: {rope}")
        angles = positions[:, None, None] * rates
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(self.dtype)

    def log_probs(self, params: Arrays, rows: Arrays) -> jax.Array:
        """The log-probability of each token but the first."""
        logits, _ = self(params, rows["tokens"], rows["segments"])
        following = jnp.roll(rows["tokens"], -1, axis=1)
        return -optax.softmax_cross_entropy_with_integer_labels(logits, following)[:, :-1]

    def tuning_loss(self, params: Arrays, rows: Arrays) -> tuple[jax.Array, Arrays]:
        is_answer = rows["is_answer"][:, 1:]
        loss = -(self.log_probs(params["policy"], rows) * is_answer).sum() / is_answer.sum()
        return loss, {"tokens": (rows["segments"] > 0).sum()}

    def grpo_loss(self, params: Arrays, groups: Arrays) -> tuple[jax.Array, Arrays]:
        """A row is one prompt's samples. Each is used for one step, so no ratio needs clipping."""
        rewards = groups["reward"]
        spread = rewards.std(1, keepdims=True) + 1e-4
        advantages = ((rewards - rewards.mean(1, keepdims=True)) / spread).reshape(-1, 1)
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), groups["samples"])
        policy, reference = (self.log_probs(params[name], rows) for name in ("policy", "reference"))
        is_answer = rows["is_answer"][:, 1:]
        gap = jnp.where(is_answer, reference - policy, 0)
        kl = (jnp.expm1(gap) - gap).sum() / is_answer.sum()
        loss = KL_WEIGHT * kl - (advantages * policy * is_answer).sum() / is_answer.sum()
        return loss, {"reward": rewards.mean(), "kl": kl, "tokens": (rows["segments"] > 0).sum()}

    def sample(self, params: Arrays, prompts: Arrays, ctx: dpjax.Context) -> Arrays:
        """Answers each prompt of shape (group, length), and stops once all answers have ended."""
        groups, length = prompts["tokens"].shape[:2], prompts["tokens"].shape[2]
        tokens, segments = (prompts[name].reshape(-1, length) for name in ("tokens", "segments"))
        room = (0, 0), (0, ANSWER_TOKENS)
        tokens, segments = jnp.pad(tokens, room), jnp.pad(segments, room, constant_values=1)
        policy = jax.tree.map(lambda x: x.astype(self.dtype), params["policy"])
        layers, width, _ = policy["layers"]["self_attn.k_proj"].shape
        shape = (layers, 2, *tokens.shape, width // self.head_width, self.head_width)
        logits, cache = self(policy, tokens[:, :length], segments, jnp.zeros(shape, self.dtype))

        def extend(carry: Any) -> Any:
            at, is_open, tokens, is_answer, logits, cache = carry
            token = jax.random.categorical(jax.random.fold_in(ctx.key, at), logits)
            tokens, is_answer = (
                tokens.at[:, at].set(token * is_open),
                is_answer.at[:, at].set(is_open),
            )
            is_open &= ~jnp.isin(token, jnp.array(self.config["eos_token_id"]))
            logits, cache = self(policy, token[:, None], segments, cache, at)
            return at + 1, is_open, tokens, is_answer, logits[:, 0], cache

        def has_more(carry: Any) -> jax.Array:
            return (carry[0] < length + ANSWER_TOKENS) & carry[1].any()

        is_open, is_answer = jnp.ones(len(tokens), bool), jnp.zeros(tokens.shape, bool)
        start = length, is_open, tokens, is_answer, logits[:, -1], cache
        _, _, tokens, is_answer, _, _ = jax.lax.while_loop(has_more, extend, start)
        segments = segments * (is_answer | (jnp.arange(tokens.shape[1]) < length))
        rows = {"tokens": tokens, "segments": segments, "is_answer": is_answer}
        return jax.tree.map(lambda x: x.reshape(*groups, -1), rows)


def load(folder: Path) -> Arrays:
    """The weights in float32, with the layers stacked for `scan`. They stay sharded throughout."""
    tensors = dpjax.load_safetensors(folder)
    names = re.findall(r"model\.layers\.0\.(\S+)\.weight", " ".join(tensors))
    layers = range(sum(name.endswith(".input_layernorm.weight") for name in tensors))
    stacks = {
        name: jnp.stack([tensors.pop(f"model.layers.{i}.{name}.weight") for i in layers])
        for name in names
    }
    return jax.tree.map(lambda x: x.astype(jnp.float32), tensors | {"layers": stacks})


def export(params: Arrays, config: Arrays, source: Path, output: Path) -> None:
    tensors = {name: x for name, x in params.items() if name != "layers"}
    for name, stack in params["layers"].items():
        tensors |= {f"model.layers.{i}.{name}.weight": stack[i] for i in range(len(stack))}
    dpjax.save_safetensors(output, tensors)
    if dpjax.init().is_main:
        for pattern in ("tokenizer*", "special_tokens*", "chat_template*", "generation_config*"):
            for file in source.glob(pattern):
                (output / file.name).write_bytes(file.read_bytes())
        config = config | dict.fromkeys(["dtype", "torch_dtype"], "float32")
        config["tie_word_embeddings"] = "lm_head.weight" not in tensors
        (output / "config.json").write_text(json.dumps(config, indent=2), "utf-8")


def packed(examples: list[tuple[list[int], list[int]]], context: int) -> Arrays:
    """Rows that each hold as many whole (prompt, answer) pairs as fit. Segment 0 is padding."""
    rows: list[list[tuple[int, int, bool]]] = [[]]
    for segment, (prompt, answer) in enumerate(examples, 1):
        if len(prompt + answer) > context:
            raise SystemExit(f"an example has {len(prompt + answer)} tokens. Raise --context.")
        if len(rows[-1]) + len(prompt + answer) > context:
            rows.append([])
        rows[-1] += [(token, segment, i >= len(prompt)) for i, token in enumerate(prompt + answer)]
    table = np.array([row + [(0, 0, False)] * (context - len(row)) for row in rows])
    return {"tokens": table[..., 0], "segments": table[..., 1], "is_answer": table[..., 2] > 0}


def grouped(prompts: list[list[int]], group: int) -> Arrays:
    """`group` copies of each prompt, padded on the left to an even length, as cuDNN needs."""
    length = 2 * -(-max(map(len, prompts)) // 2)
    tokens = np.array([[[-1] * (length - len(prompt)) + prompt] * group for prompt in prompts])
    return {"tokens": np.maximum(tokens, 0), "segments": (tokens >= 0).astype(int)}


def reward(text: str) -> float:
    """Whether `text` is a prompt with the right answer, and nothing more."""
    match = re.fullmatch(r"max\((\d+),(\d+)\)=(\d+)", text)
    return float(bool(match) and int(match[3]) == max(int(match[1]), int(match[2])))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Tunes a Llama, and then trains it by GRPO.")
    add = parser.add_argument
    add("--model", default=MODEL, help="a Llama on Hugging Face, or a folder")
    add("--tuning-steps", type=int, default=8)
    add("--grpo-steps", type=int, default=24)
    add("--tuning-rate", type=float, default=1e-4)
    add("--grpo-rate", type=float, default=2e-5)
    add("--batch-size", type=int, default=8, help="packed rows or prompts, over all devices")
    add("--context", type=int, default=48, help="tokens in a packed row; an even number")
    add("--group", type=int, default=4, help="samples for each prompt")
    add("--held-out", type=int, default=64, help="prompts on which the reward is reported")
    add("--every", type=int, default=8, help="steps between checkpoints")
    add("--checkpoint-dir", type=Path, help="save there, and resume from there")
    add("--output", type=Path, help="a folder for the result, which transformers loads")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    dpjax.init()
    folder = Path(args.model)
    if not folder.is_dir():
        files = ["*.json", "*.jinja", "model*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if config["model_type"] != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
        raise SystemExit(f"{args.model} is not a Llama without biases, as this example needs.")
    model = (
        Llama(config, jnp.bfloat16, "cudnn") if jax.default_backend() == "gpu" else Llama(config)
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    rng, end = np.random.default_rng(0), int(np.ravel(config["eos_token_id"])[0])
    pairs = rng.permuted(rng.permutation(list(itertools.combinations(range(10, 100), 2))), axis=1)
    prompts = [list(tokenizer.encode(f"max({a},{b})=").ids) for a, b in pairs]
    # An answer is encoded with its prompt, since some tokenizers begin every text with a space.
    texts = [list(tokenizer.encode(f"max({a},{b})={rng.choice([a, b])}").ids) for a, b in pairs]
    examples = [(x, [*text[len(x) :], end]) for x, text in zip(prompts, texts, strict=True)]
    held_out = dpjax.batches(grouped(prompts[: args.held_out], args.group), args.batch_size)

    def rollouts(state: dpjax.TrainState, batches: Any, **options: Any) -> Arrays:
        samples = dpjax.predict(model.sample, state, batches, **options)
        rewards = np.zeros(samples["tokens"].shape[:2], np.float32)
        for index in np.ndindex(rewards.shape):
            ids = samples["tokens"][index][samples["segments"][index] > 0]
            rewards[index] = reward(tokenizer.decode(ids.tolist(), skip_special_tokens=True))
        return {"samples": samples, "reward": rewards}

    def train(
        name: str, loss: Callable, rate: float, steps: int, params: Arrays, data: Arrays
    ) -> Arrays:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        init, step = dpjax.make_train_step(loss, optimizer, shard_params=True, trainable="policy")
        batches = dpjax.batches(data, args.batch_size, epochs=sys.maxsize, shuffle=True)
        directory = args.checkpoint_dir and args.checkpoint_dir / name

        def log(number: int, metrics: dict[str, float]) -> None:
            bar.write(f"{name} {number}: " + ", ".join(f"{k} {x:.5g}" for k, x in metrics.items()))

        with dpjax.Checkpoints(directory, keep=1, data=batches) as checkpoints:
            state = checkpoints.restore(init(params))
            params.clear()  # From here on, the state has the only copy of the weights.
            numbers = range(int(state.step) + 1, steps + 1)
            bar = dpjax.progress(itertools.islice(batches, len(numbers)), count="tokens", log=log)
            for number, batch in enumerate(bar, numbers.start):
                if name == "grpo":
                    batch = rollouts(state, [batch], local=True)
                state, metrics = step(state, batch)
                bar.show(metrics)
                if number % args.every == 0 or number == steps:
                    checkpoints.save(state)
        rewards = rollouts(state, held_out, key=jax.random.key(0))["reward"]
        bar.write(f"held-out reward after {name}: {rewards.mean():.4f}")
        return {"policy": state.params["policy"]}

    data = packed(examples[args.held_out :], args.context)
    params = {"policy": load(folder)}
    params = train("tuning", model.tuning_loss, args.tuning_rate, args.tuning_steps, params, data)
    data = grouped(prompts[args.held_out :], args.group)
    params["reference"] = jax.tree.map(lambda x: x.astype(model.dtype), params["policy"])
    params = train("grpo", model.grpo_loss, args.grpo_rate, args.grpo_steps, params, data)
    if args.output:
        export(params["policy"], config, folder, args.output)


if __name__ == "__main__":
    main(parse())
