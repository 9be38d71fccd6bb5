"""What a case is, and the NumPy that makes its parameters and its rows.

A case is a function that imports its library and returns `params, loss`. Nothing is imported or
built until it is called. `loss(params, batch, key)` is a scalar, written for one device.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

FEATURES, CLASSES, LENGTH, VOCABULARY = 5, 3, 6, 11


class Case(NamedTuple):
    params: Any
    make_batch: Callable
    loss: Callable


class Cases(dict):
    """Each name's function that returns its `Case`. `@cases.on(make_batch)` adds one."""

    def on(self, make_batch):
        def add(build):
            @functools.cache
            def make():
                params, loss = build()
                return Case(params, lambda n: make_batch(np.random.default_rng(n), n), loss)

            self[build.__name__] = make
            return build

        return add


def filled(shapes):
    """Random values for a tree of shapes. An initializer would compile, and leave biases at 0."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)


def weights(**shapes):
    return filled({name: np.empty(shape) for name, shape in shapes.items()})


def mlp_weights(outputs, inputs=FEATURES):
    return weights(w1=(inputs, 7), b1=7, w2=(7, outputs), b2=outputs)


def mlp(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def drifting(rng, rows, *shape):
    """Normal rows whose mean and spread grow, so that no device's share resembles the whole."""
    ramp = np.linspace(0, 1, rows).reshape(-1, *[1] * len(shape))
    return rng.normal(2 * ramp - 0.7, 0.3 + 1.2 * ramp, (rows, *shape)).astype(np.float32)


def integers(rng, bound, *shape):
    return rng.integers(bound, size=shape, dtype=np.int32)


def prefixes(rows, length, shortest=1):
    """A mask whose rows shrink from `length` to `shortest`."""
    return np.arange(length) < np.linspace(length, shortest, rows).round()[:, None]


def table(rng, rows):
    return {
        "x": drifting(rng, rows, FEATURES),
        "view": drifting(rng, rows, FEATURES),
        "y": drifting(rng, rows, 2),
        "label": integers(rng, CLASSES, rows),
        "weight": np.geomspace(3, 0.1, rows, dtype=np.float32),
    }


def images(rng, rows):
    return {"image": drifting(rng, rows, 4, 4, 2), "label": integers(rng, CLASSES, rows)}


def sentences(rng, rows):
    """Token 0 is padding."""
    mask = prefixes(rows, LENGTH)
    tokens, targets = (1 + integers(rng, VOCABULARY - 1, 2, rows, LENGTH)) * mask
    label = integers(rng, CLASSES, rows)
    return {"tokens": tokens, "targets": targets, "mask": mask, "label": label}


def series(rng, rows):
    return {"x": drifting(rng, rows, LENGTH, 2), "y": drifting(rng, rows, 2)}
