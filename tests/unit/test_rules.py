"""Each rule of the table by itself: every strategy that it allows, against whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dpjax._core.placement import REPLICATED, Partial, Split
from dpjax._jaxpr import axes, primitives
from dpjax._jaxpr.atoms import dtype_of, shape_of
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._partition import strategies
from dpjax._partition.reshard import COMBINE, reshard
from tests.oracle import normal

pytestmark = pytest.mark.interpreters
SHARDS = 2
X, Y, SQUARES = normal(0, 4, 6, 2), normal(1, 4, 6, 2), normal(2, 4, 2, 2)
POSITIVE = SQUARES @ SQUARES.mT + np.eye(2, dtype=np.float32)
IDS = np.int32([[3, 0], [1, 1], [5, 2], [0, 4]])
WINDOW = (1, 2, 1), (1, 2, 1), "VALID"


def keys():
    return jax.random.split(jax.random.key(0), (4, 2))


def scatters(x):
    at = x.at[:, IDS[0]]
    batched = jax.vmap(lambda x, ids: x.at[ids].add(1.0))(x, IDS)
    return batched, at.set(1.0), at.multiply(2.0), at.subtract(2.0), at.max(0.0), at.min(0.0)


EXAMPLES = {
    "elementwise": lambda x: (x * Y[:1], jnp.where(x > 0, x, Y), lax.clamp(-1.0, x, 1.0)),
    "recasts": lambda x: lax.bitcast_convert_type(x, jnp.int16),
    "moving": lambda x: (x.transpose(2, 0, 1), x[:, ::-1], x[:, 1:5:2], x[:, None].squeeze(1)),
    "reshapes": lambda x: (x.reshape(24, 2), x.reshape(2, 2, 12), x.reshape(4, 2, 3, 2)),
    "joining": lambda x: (
        jnp.concatenate([x, Y], 1),
        jnp.stack([x, Y], 1),
        jnp.pad(x, [(0, 0), (1, 2), (0, 0)]),
    ),
    "parting": lambda x: (lax.split(x, [2, 4], 1), jnp.unstack(x, axis=1), jnp.tile(x, (1, 2, 1))),
    "windows": lambda x: (
        lax.dynamic_slice(x, (0, 2, 0), (4, 2, 2)),
        lax.dynamic_update_slice(x, Y[:, :2], (0, 3, 0)),
    ),
    "gathers": lambda x: (x[:, IDS], x[IDS % 4], jnp.take_along_axis(x[..., 0], IDS, 1)),
    "scatters": scatters,
    "reductions": lambda x: [
        fn(x, axis=1) for fn in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.argmax, jnp.argmin)
    ],
    "logic": lambda x: ((x > 1).any(1), (x > -1).all(1), lax.reduce_or(jnp.int32(9 * x), [1])),
    "any reduction": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b * 0, [1]),
    "along an axis": lambda x: (
        [fn(x, 1) for fn in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp, jnp.sort)],
        lax.top_k(x, 1),
        lax.approx_max_k(x, 1, reduction_dimension=1),
        jnp.fft.fft2(x),
    ),
    "pooling": lambda x: (
        lax.reduce_window(x, 0.0, lax.add, *WINDOW),
        jax.grad(lambda x: (lax.reduce_window(x, -np.inf, lax.max, *WINDOW) ** 2).sum())(x),
    ),
    "products": lambda x: (jnp.einsum("bij,bik->bjk", x, Y), jnp.einsum("aij,bij->ab", x, Y)),
    "convolution": lambda x: lax.conv(x, Y[:, :, :1], (1,), "SAME"),
    "matrices": lambda _: (
        lax.linalg.cholesky(POSITIVE),
        lax.linalg.lu(POSITIVE),
        lax.linalg.lu_pivots_to_permutation(jnp.asarray(IDS % 2), 2),
        lax.linalg.svd(POSITIVE, compute_uv=False),
        [lax.linalg.triangular_solve(POSITIVE, SQUARES, left_side=side) for side in (True, False)],
    ),
    "random": lambda x: (
        jax.vmap(jax.vmap(lambda key: jax.random.bits(key, (6,))))(keys()),
        jax.vmap(jax.vmap(lambda key: jax.random.gamma(key, jnp.ones(2))))(keys()),
    ),
}


def plain(x):
    return np.asarray(
        jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    )


def check(eqn, operands, wholes):
    """Runs each strategy that starts from an axis of an operand. Returns how many there are."""
    found = []
    for i, atom in enumerate(eqn.invars):
        for axis in (d for d, length in enumerate(shape_of(atom)) if length % SHARDS == 0):
            splits = [Split(axis) if j == i else None for j in range(len(operands))]
            strategy = strategies.by_labels(eqn, splits, SHARDS)
            found += [strategy] if strategy and strategy not in found else []
    for strategy in found:
        pairs = list(zip(operands, strategy.operands, strict=True))
        local = strategies.on_shards(eqn, strategy, SHARDS)
        shards = [
            bind(local, [jnp.split(x, SHARDS, s.axis)[n] if s else x for x, s in pairs])
            for n in range(SHARDS)
        ]
        for whole, split, *own in zip(wholes, strategy.results, *shards, strict=True):
            joined = (
                jnp.concatenate(own, split.axis)
                if split
                else functools.reduce(COMBINE[strategy.op], own)
            )
            np.testing.assert_allclose(plain(joined), plain(whole), 1e-5, 1e-5, err_msg=str(eqn))
    return len(found)


@functools.cache
def checked(name):
    """The rules that had a strategy in that example."""
    rules = set()

    def rule(eqn, operands):
        if (inner := primitives.callee(eqn)) is not None:
            return interpret(inner, operands, rule)
        wholes = bind(eqn, operands)
        if check(eqn, operands, wholes):
            rules.add(primitives.rule_of(eqn))
        return wholes

    interpret(jax.make_jaxpr(EXAMPLES[name])(X), [X], rule)
    return rules


@pytest.mark.parametrize("name", EXAMPLES)
def test_shards_give_what_whole_arrays_give(name):
    assert checked(name)


@pytest.mark.slow
def test_every_way_to_label_axes_has_an_example():
    """Kernels and other libraries' primitives are tested in `tests/loss` and `tests/libraries`."""
    seen = {rule.axes for name in EXAMPLES for rule in checked(name)}
    elsewhere = Trait.KERNEL | Trait.FOREIGN | Trait.QUANTISED
    missing = {
        name
        for name, rule in primitives.RULES.items()
        if rule.axes not in {*seen, None, axes.high_level} and not rule.traits & elsewhere
    }
    # The oldest JAX has no such primitives, and traces those functions to others.
    assert missing <= ({"stack", "unstack"} if jax.__version_info__ < (0, 11) else set())


@pytest.mark.slow
def test_what_the_table_calls_elementwise_is():
    """Every such primitive of one or two floats that has no parameters to speak of."""
    tried = 0
    for word, name in primitives.EXPORTED.items():
        fn = getattr(lax, word, None)
        if not (fn and primitives.RULES[name].traits & Trait.ELEMENTWISE):
            continue
        for args in ([abs(X)], [abs(X), abs(Y)]):
            try:
                eqn = jax.make_jaxpr(fn)(*args).eqns[-1]
            except (TypeError, ValueError, IndexError):
                continue
            if len(eqn.invars) == len(args):
                tried += bool(check(eqn, args, bind(eqn, args)))
    assert tried > 50


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_what_the_table_calls_linear_is(name):
    def rule(eqn, operands):
        if (inner := primitives.callee(eqn)) is not None:
            return interpret(inner, operands, rule)
        results = bind(eqn, operands)
        scales = (
            len(operands) if has(eqn, Trait.ADDS) else int(has(eqn, Trait.LINEAR | Trait.BILINEAR))
        )
        if scales and dtype_of(eqn.invars[0]) == np.float32:
            doubled = bind(eqn, [2 * x if i < scales else x for i, x in enumerate(operands)])
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, 2 * b, 1e-5), doubled, results)
        return results

    interpret(jax.make_jaxpr(EXAMPLES[name])(X), [X], rule)


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(primitives.RULES, lax.cumsum_p.name, primitives.Rule(axes.aligned))
    with pytest.raises(AssertionError):
        checked.__wrapped__("along an axis")


class Mapped:
    """The `Peers` along an axis of `vmap`."""

    def all_gather(self, values, placements):
        return [
            lax.all_gather(x, "i", axis=p.axis, tiled=True)
            for x, p in zip(values, placements, strict=True)
        ]

    def all_reduce(self, values, _):
        return lax.psum(values, "i")

    def own_shard(self, whole, placement):
        return jnp.stack(jnp.split(whole, SHARDS, placement.axis))[lax.axis_index("i")]

    def is_first(self):
        return lax.axis_index("i") == 0


def test_resharding_between_any_placements_keeps_the_value():
    placements = REPLICATED, Split(0), Split(1), Partial()

    def round_trip(_):
        values, old = [X] * len(placements), [REPLICATED] * len(placements)
        for turn in (0, 1, 3, 2, 0):
            new = placements[turn:] + placements[:turn]
            values, old = reshard(values, old, new, Mapped()), new
        return reshard(values, old, [REPLICATED] * len(old), Mapped())

    for x in jax.vmap(round_trip, axis_name="i")(jnp.arange(SHARDS)):
        np.testing.assert_array_equal(x, [X, X])
