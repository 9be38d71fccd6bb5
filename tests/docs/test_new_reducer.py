"""The architecture page's reducer, added by its one line, works with everything else."""

import numpy as np
import optax
import pytest

import dpjax
from dpjax._step import options as step_options
from tests.docs.test_docs import snippets
from tests.jobs import ROOT
from tests.oracle import assert_close, mesh_of, normal


def linear(params, x):
    return x @ params["w"]


@pytest.mark.parametrize("options", [{"shard_optimizer": True, "accumulate": 2}, {}], ids=str)
def test_it_trains_explains_and_resumes(options, monkeypatch, tmp_path):
    page, names = ROOT / "docs/architecture.md", {"__name__": __name__}
    exec(snippets(page)[0], names)
    assert '`"sign": Sign(),`' in page.read_text()
    monkeypatch.setitem(step_options.COMPRESSORS, "sign", names["Sign"]())
    options = {"mesh": mesh_of(4), "compression": "sign", **options}
    init, step = dpjax.make_train_step(linear, optax.sgd(1.0), **options)
    params, batches = {"w": np.zeros(6)}, [normal(i, 8, 6) for i in range(2)]
    assert "Sign" in str(step.explain(init(params), batches[0]))
    dpjax.Checkpoints(tmp_path).save(step(init(params), batches[0])[0])
    state, _ = step(dpjax.Checkpoints(tmp_path).restore(init(params)), batches[1])

    expected, errors = 0, 0
    for x in batches:
        owed = x.reshape(4, 2, 6).sum(1) / 8 + errors
        sent = np.sign(owed) * abs(owed).mean(1, keepdims=True)
        expected, errors = expected - sent.sum(0), owed - sent
    assert_close(state.params["w"], expected)
