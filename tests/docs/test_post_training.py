"""The post-training example, on a tiny Llama and for a few steps on the real SmolLM2."""

import json
import re
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

import dpjax
from examples import post_training
from tests.jobs import ROOT, succeed, write
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.slow
WIDTH, HIDDEN, LAYERS = 32, 64, 2
VOCABULARY = ["<pad>", "<end>", *"0123456789max(,)="]
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "eos_token_id": [1],
}


def write_tiny(folder):
    """A random Llama with grouped heads and a head of its own, and a tokenizer of characters."""
    layer = {"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH)}
    layer |= {"self_attn.k_proj": (WIDTH // 2, WIDTH), "self_attn.v_proj": (WIDTH // 2, WIDTH)}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"model.layers.{i}.{name}": x for i in range(LAYERS) for name, x in layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (len(VOCABULARY), WIDTH))
    shapes |= {"model.norm": (WIDTH,)}
    tensors = {
        f"{name}.weight": normal(seed, *shape) / 8 + (len(shape) == 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = [{"id": i, "content": VOCABULARY[i], "special": True} | flags for i in range(2)]
    model = {"type": "BPE", "vocab": {x: i for i, x in enumerate(VOCABULARY)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": special, "model": model}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"decoder": {"type": "Fuse"}}))
    return folder


@pytest.fixture
def tiny(tmp_path):
    return write_tiny(tmp_path / "tiny")


def test_packing_and_padding_change_no_probability(tiny):
    model, params = post_training.Llama(CONFIG), post_training.load(tiny)
    log_probs = jax.jit(model.log_probs)
    examples = [([2, 3, 4], [5, 1]), ([6, 7, 8, 9], [1]), ([4, 2], [3, 3, 1])]
    together, apart = (post_training.packed(examples, context) for context in (12, 5))
    assert together["tokens"].shape == (2, 12) and apart["segments"].all()
    a, b = (np.asarray(log_probs(params, x))[x["is_answer"][:, 1:]] for x in (together, apart))
    assert len(a) == 6
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_the_cache_gives_the_samples_of_whole_passes(tiny):
    model, params, key = post_training.Llama(CONFIG), post_training.load(tiny), jax.random.key(0)
    prompts = post_training.grouped([[2, 3, 4], [5], [6, 7, 8, 9], [3, 3], [4, 2]], 8)
    samples = dpjax.predict(model.sample, {"policy": params}, dpjax.batches(prompts, 8), key=key)
    rows = {name: x.reshape(40, -1) for name, x in samples.items()}
    params = jax.device_get(params)
    logits, _ = jax.jit(model.__call__)(params, rows["tokens"], rows["segments"])
    is_open = np.ones(40, bool)
    for at in range(4, 4 + post_training.ANSWER_TOKENS):
        expected = np.asarray(
            jax.random.categorical(jax.random.fold_in(key, at), logits[:, at - 1])
        )
        np.testing.assert_array_equal(rows["is_answer"][:, at], is_open)
        np.testing.assert_array_equal(rows["tokens"][is_open, at], expected[is_open])
        is_open &= np.asarray(expected) != 1
    assert 0 < is_open.sum() < 40


def test_a_grpo_step_is_that_of_one_device_and_favours_the_rewarded_samples(tiny):
    model, policy = post_training.Llama(CONFIG), post_training.load(tiny)
    params = {"policy": policy, "reference": jax.tree.map(lambda x: 0.9 * x, policy)}
    rows = post_training.packed([([2 + i // 2, 3], [4 + i, 1]) for i in range(10)], 4)
    samples = {name: x.reshape(5, 2, 4) for name, x in rows.items()}
    groups = {"samples": samples, "reward": np.tile(np.float32([1, 0]), (5, 1))}
    options = {"shard_params": True, "trainable": "policy"}
    init, step = dpjax.make_train_step(model.grpo_loss, optax.sgd(0.01), **options)
    state, metrics = step(init(params), groups)

    params, trained = jax.device_get((params, state.params["policy"]))
    grads, expected = jax.jit(jax.grad(model.grpo_loss, has_aux=True))(params, groups)
    assert_close(trained, jax.tree.map(lambda x, g: x - 0.01 * g, params, grads)["policy"])
    assert metrics["kl"] == pytest.approx(float(expected["kl"]), rel=1e-3) and metrics["kl"] > 0
    log_probs = jax.jit(model.log_probs)
    gains = (log_probs(trained, rows) - log_probs(params["policy"], rows))[:, 1]
    assert gains[::2].mean() > 0 > gains[1::2].mean()


def test_the_reward_is_for_the_larger_number_alone():
    texts = ["max(47,82)=82", "max(82,47)=82", "max(47,82)=47", "max(47,82)=82)", "max(47,82)="]
    assert list(map(post_training.reward, texts)) == [1, 1, 0, 0, 0]


def test_demonstrations_earn_rewards_if_the_tokenizer_begins_texts_with_a_space(tiny, monkeypatch):
    """The tokenizers of Llama 2 and TinyLlama do so."""
    file = tiny / "tokenizer.json"
    spec = json.loads(file.read_text()) | {"normalizer": {"type": "Prepend", "prepend": "▁"}}
    spec["model"]["vocab"]["▁"] = len(VOCABULARY)
    file.write_text(json.dumps(spec))

    def stop(examples, context):
        raise StopIteration(examples)

    monkeypatch.setattr(post_training, "packed", stop)
    monkeypatch.setattr("sys.argv", ["", "--model", str(tiny)])
    with pytest.raises(StopIteration) as stopped:
        post_training.main(post_training.parse())
    letters = [*VOCABULARY, " "]
    texts = ["".join(letters[i] for i in x[1:] + y[:-1]) for x, y in stopped.value.value]
    assert np.mean(list(map(post_training.reward, texts))) == pytest.approx(0.5, abs=0.05)


def steps(output, name):
    return [int(number) for number in re.findall(rf"{name} (\d+): ", output)]


# The logits of transformers 5.27 in float32, for every 8,192nd token after "max(47,82)=".
LOGITS = [18.91356, 15.47551, 15.84010, 15.89611, 14.10214, 15.15779]


def test_smollm2_for_a_few_steps(tmp_path):
    flags = ["--tuning-steps", 2, "--grpo-steps", 1, "--batch-size", 2, "--context", 12]
    flags += ["--group", 2, "--held-out", 2, "--output", tmp_path]
    output = succeed("examples/post_training.py", *flags, cwd=ROOT)
    assert steps(output, "tuning") == [1, 2] and steps(output, "grpo") == [1]
    assert "Warning" not in output

    source = Path(huggingface_hub.hf_hub_download(post_training.MODEL, "config.json")).parent
    before, after = (jax.device_get(post_training.load(x)) for x in (source, tmp_path))
    # Adam moves a weight by about its learning rate in each step.
    moves = jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), before, after))
    assert min(moves) > 1e-5 and max(moves) < 3e-4
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile()
    tokens = np.array([list(tokenizer.encode("max(47,82)=").ids)])
    model = post_training.Llama(json.loads((tmp_path / "config.json").read_text()))
    logits, _ = jax.jit(model.__call__)(before, tokens, np.ones_like(tokens))
    np.testing.assert_allclose(logits[0, -1, ::8192], LOGITS, atol=1e-3)


SHOWING_SAMPLES = """
from examples import post_training

def reward(text, own=post_training.reward):
    print("sample", text, flush=True)
    return own(text)

post_training.reward = reward
post_training.main(post_training.parse())
"""


@pytest.mark.drill
def test_two_processes_that_resume_give_the_samples_and_weights_of_one(tiny, tmp_path):
    script = write(tmp_path, SHOWING_SAMPLES)

    def run(processes, grpo_steps, *more):
        flags = ["--model", tiny, "--tuning-steps", 60, "--tuning-rate", 1e-2, "--every", 100]
        flags += ["--grpo-steps", grpo_steps, "--grpo-rate", 1e-3, "--batch-size", 7, "--group", 8]
        flags += ["--held-out", 3, "--output", tmp_path / str(processes)]
        return succeed("-n", processes, script, *flags, *more)

    def samples(*outputs):
        return {text for output in outputs for text in re.findall("sample (.*)", output)}

    one = run(1, 4)
    first, second = (run(2, n, "--checkpoint-dir", tmp_path / "run") for n in (2, 4))
    assert steps(first, "grpo") == [1, 2]
    assert steps(second, "tuning") == [] and steps(second, "grpo") == [3, 4]
    # The first job also samples the held-out prompts after its second step.
    assert samples(second) < samples(one) <= samples(first, second)
    rewards = [re.findall(r"reward ([\d.]+)", output) for output in (one, first + second)]
    assert rewards[0] == rewards[1] and any(map(float, rewards[0]))
    a, b = (safetensors.numpy.load_file(tmp_path / n / "model.safetensors") for n in "12")
    for name, x in a.items():
        np.testing.assert_allclose(b[name], x, atol=2e-4, err_msg=name)
