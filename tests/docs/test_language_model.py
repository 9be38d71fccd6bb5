"""The language model example."""

import re
import shutil

import numpy as np
import pytest
import tokenizers

from tests.flax_nnx import need_nnx
from tests.jobs import ROOT, succeed

need_nnx()

from examples import language_model  # noqa: E402


def test_every_token_is_predicted_once_from_those_before_it():
    rows = language_model.to_rows([[1, 2, 3], [4], [5, 6]], boundary=9, context=3)
    assert rows["tokens"].tolist() == [[9, 1, 2], [3, 9, 9], [9, 4, 9], [9, 5, 6]]
    assert rows["next"].tolist() == [[1, 2, 3], [9, 9, 9], [4, 9, 9], [5, 6, 9]]
    assert rows["real"].tolist() == [[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]]


def test_a_tokenizer_replaces_bytes(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    encode, boundary = language_model.tokenizer(str(tmp_path / "tokenizer.json"))
    assert (encode("b a b"), boundary) == ([1, 0, 1], 2)


@pytest.mark.drill
def test_two_processes_resume_one_device_sharded_and_go_on_alike(tmp_path):
    train, test = language_model.read(None)
    assert not set(train) & set(test)
    (tmp_path / "text").write_text("\n\n".join(train[:30]), "utf-8")
    flags = ["--text", tmp_path / "text", "--checkpoint-dir", tmp_path / "run", "--every", 20]
    flags += ["--layers", 1, "--width", 16, "--context", 16, "--batch-size", 22]
    flags += ["--dtype", "float32", "--learning-rate", 3e-3, "--losses", tmp_path / "losses"]

    def run(*job, more=()):
        output = succeed(*job, "examples/language_model.py", *flags, *more, cwd=ROOT)
        assert ("this step uses shard_" in output) == bool(more)
        perplexity = float(re.findall(r"perplexity ([\d.]+)", output)[-1])
        return np.loadtxt(tmp_path / "losses"), perplexity

    whole, expected = run()
    assert whole[0, 1] == pytest.approx(np.log(257), abs=0.1) and expected < 100
    shutil.rmtree(tmp_path / "run" / str(len(whole)))
    resumed, perplexity = run("-n", 2, "--devices-per-process", 2, more=["--memory", "160KiB"])
    np.testing.assert_allclose(resumed, whole[20:], rtol=1e-5)
    assert perplexity == pytest.approx(expected, rel=1e-5)
