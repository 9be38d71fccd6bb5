"""Writes `recorded.json`. Run it with the released package, never with the current one.

Unpack commit cac15dd, copy this folder into its `tests`, and run there:

    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python -m tests.released.record

The tests call the same functions on the current package.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import optax

import dpjax
from tests.oracle import mesh_of

FILE = Path(__file__).with_name("recorded.json")
MODULES = ["dpjax", "dpjax.host", "dpjax.linen", "dpjax.nnx", "dpjax.testing"]
_SPECIAL = {"__call__", "__enter__", "__exit__", "__iter__", "__len__", "__next__"}


def parameters(fn):
    """Each as "KIND name" or "KIND name=default"."""
    found = inspect.signature(fn).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
        if p.name != "self"
    ]


def members(name, kind):
    """What dpjax itself gives a class. Flax's layers take Flax's arguments."""
    if name.endswith("BatchNorm"):
        return {f"{name}.__call__": parameters(kind.__call__)}
    own = [c for c in kind.__mro__ if c.__module__.startswith("dpjax")]
    return {
        f"{name}.{key}": parameters(x) if inspect.isfunction(x := getattr(kind, key)) else None
        for key in sorted({key for c in own for key in vars(c)})
        if key in _SPECIAL or not key.startswith("_")
    }


def interface(module):
    """The parameters of each public name, or None where it is not called."""
    found, loaded = {}, importlib.import_module(module)
    for name in loaded.__all__:
        x = getattr(loaded, name)
        found[name] = parameters(x) if callable(x) and name != "BatchNorm" else None
        if inspect.isclass(x):
            found |= members(name, x)
    if module == "dpjax":
        init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        found["make_train_step()[0]"] = parameters(init)
        found["value_and_grad()"] = parameters(dpjax.value_and_grad(lambda w, x: w * x))
        found |= members("make_train_step()[1]", type(step))
        found |= members("batches()", type(dpjax.batches(np.ones(4), 4)))
        found |= members("progress()", type(dpjax.progress([])))
    return found


def flags(*command):
    """Those in the usage line of a command, which must exist."""
    with (
        mock.patch.object(sys, "argv", ["dpjax", *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("dpjax", run_name="__main__")
    usage = re.sub(r"\x1b\[[\d;]*m", "", text.getvalue()).split("\n\n")[0]
    return sorted(set(re.findall(r"\[(--?[a-z][a-z-]*)", usage)))


def variables():
    """The environment variables that the package's code spells out."""
    source = "".join(p.read_text() for p in Path(dpjax.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r'"(DPJAX_[A-Z_]+)"', source)))


def order(devices, **options):
    """Two shuffled epochs of ten rows, in batches of four."""
    data = dpjax.batches(
        np.arange(10), 4, epochs=2, shuffle=True, seed=3, mesh=mesh_of(devices), **options
    )
    return [np.asarray(batch.data)[np.asarray(batch.mask)].tolist() for batch in data]


if __name__ == "__main__":
    print("Recording", dpjax.__file__)
    sections = {module: interface(module) for module in MODULES} | {
        "flags": {command: flags(command) for command in ("run", "doctor")},
        "environment": {"variables": variables()},
        "order": {"all": order(4), "drop_remainder": order(4, drop_remainder=True)},
    }
    blocks = [
        f' "{title}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(x)}' for key, x in section.items())
        + "\n }"
        for title, section in sections.items()
    ]
    FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
