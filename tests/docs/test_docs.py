"""The manual's snippets and the docstrings' examples run."""

import doctest
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.flax_nnx import NNX_IS_BROKEN, need_nnx
from tests.jobs import ROOT


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def public():
    for name in dpjax.__all__ if NNX_IS_BROKEN else [*dpjax.__all__, "nnx"]:
        value = getattr(dpjax, name)
        if inspect.ismodule(value):
            yield from (f"dpjax.{name}.{inner}" for inner in value.__all__)
        else:
            yield f"dpjax.{name}"


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for snippet in snippets(page):
        if "nnx" in snippet:
            need_nnx()
        exec(compile(snippet, page.name, "exec"), names)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(names.get("metrics")))


@pytest.mark.parametrize("name", [*public(), "dpjax._step.train_step.Step"])
def test_every_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, _, attribute = name.rpartition(".")
    text = getattr(importlib.import_module(module), attribute).__doc__
    names = {"dpjax": dpjax, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    if "nnx" in text:
        names["nnx"] = need_nnx()
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    )
    assert result.attempted and not result.failed
