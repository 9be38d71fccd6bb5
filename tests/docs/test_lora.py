"""The LoRA example, for a few steps, on the real distilgpt2."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

from tests.flax_nnx import need_nnx
from tests.jobs import ROOT, succeed

need_nnx()

from examples import lora  # noqa: E402

pytestmark = pytest.mark.drill
FLAGS = ["--steps", 3, "--context", 8, "--batch-size", 4, "--held-out", 4, "--dtype", "float32"]


def run(*job, more=()):
    """The perplexity before and after."""
    output = succeed(*job, "examples/lora.py", *FLAGS, *more, cwd=ROOT, XLA_FLAGS="")
    assert re.search(r"step 3: .*grad_norm.*learning_rate", output)
    return [float(x) for x in re.findall(r"perplexity ([\d.]+)", output)]


def test_nnx_adapters_on_two_processes_are_those_of_one(tmp_path):
    one = run(more=["--output", tmp_path / "1"])
    two = run("-n", 2, more=["--output", tmp_path / "2", "--model", lora.find(lora.MODEL)])
    assert two == pytest.approx(one, rel=1e-3) and one[1] < one[0] < 500
    a, b = (safetensors.numpy.load_file(tmp_path / n / "adapter_model.safetensors") for n in "12")
    assert len(a) == 12 and all(x.any() for x in a.values())
    for name, x in a.items():
        assert np.linalg.norm(b[name] - x) < 0.01 * np.linalg.norm(x)
    # Without it, PEFT's AutoPeftModelForCausalLM refuses the folder.
    config = json.loads((tmp_path / "1" / "adapter_config.json").read_text())
    assert config["task_type"] == "CAUSAL_LM"


def test_nnx_with_all_weights_sharded(tmp_path):
    before, after = run("--devices-per-process", 2, more=["--full", "--output", tmp_path])
    assert after < before < 500
    assert lora.load(tmp_path, np.float32, None).wte.weight.shape == (50257, 768)
