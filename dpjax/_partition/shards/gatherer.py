"""Running a function of whole parameters on their shards, as in FSDP or ZeRO-3.

The function is traced on whole shapes, and the trace is interpreted with a `Weight` for each
sharded parameter. Casts, transposes, calls and scans pass it on (`weights.py`). The first operation
that needs all of it gathers it (`gather.py`), or only the rows that it reads (`lookup.py`). So the
gather comes after the model's own cast, and inside its loop over layers.

JAX then differentiates the result, which puts each reduce-scatter where its gradient appears.
Every device must take part in a gather, so none is put inside a `cond` or a `while`.

Without a gradient, the weights that a loop reads again and again are gathered first (`loops.py`).
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._core.dtypes import is_inexact
from dpjax._core.trees import PyTree
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import open_jaxpr, size_of
from dpjax._jaxpr.control_flow import Dependence, Reports, bodies, rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, interpret, traced, without_sharding
from dpjax._jaxpr.narrower import with_narrower_inputs
from dpjax._jaxpr.primitives import Trait, has, is_identity
from dpjax._partition.shards.gather import Scatter, all_gather, finite_grad_unless, regathering
from dpjax._partition.shards.lookup import fetch_rows, look_up
from dpjax._partition.shards.loops import held_dtypes
from dpjax._partition.shards.weights import (
    Constant,
    Weight,
    bare,
    is_weight,
    recut,
    without_gather,
)
from dpjax._runtime.compat import has_side_effects, remat_params, scan_layout

# The most gathers of one array. One that is used more often, as in an RNN, is kept whole.
_MOST_GATHERS = 2


@dataclasses.dataclass(frozen=True)
class Gatherer:
    """How the parameters are sharded. By default none is, and it changes nothing."""

    dims: tuple[int | None, ...] = ()
    """For each leaf, the axis that it is cut along."""
    shards: int = 1
    scatter: Scatter | None = None
    """How a gradient returns to the shards. None if the function is not differentiated."""
    room: float = math.inf
    """The bytes of whole weights that a device may hold through a `scan`, without a gradient."""

    @property
    def is_needed(self) -> bool:
        return any(dim is not None for dim in self.dims)

    def _weights(self, params: PyTree) -> list[Any]:
        groups = Groups(self.shards)
        return [
            x if dim is None else Weight(x, dim, x.shape[dim] * self.shards, x.dtype, groups)
            for x, dim in zip(jax.tree.leaves(params), self.dims, strict=True)
        ]

    def whole(self, params: PyTree) -> PyTree:
        """The whole parameters, to trace with. Their gathers are dead code unless they are used."""
        if not self.is_needed:
            return params
        leaves = (all_gather(x, self.scatter) if is_weight(x) else x for x in self._weights(params))
        return jax.tree.structure(params).unflatten(leaves)

    def call(
        self, fn: Callable[[PyTree], PyTree], params: PyTree, has_weight: Any = None
    ) -> PyTree:
        """`fn` of the whole parameters. For `has_weight`, see `finite_grad_unless`."""
        if not self.is_needed:
            return fn(params)
        weights = self._weights(params)
        like = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in weights)
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(
            jax.tree.structure(params).unflatten(like)
        )
        scope = _Scope(self, has_weight)
        if self.scatter is None:
            jaxpr, weights = scope.holding(jaxpr, weights, held_dtypes(jaxpr, weights, self.room))
        return jax.tree.structure(shapes).unflatten(map(scope.whole, scope.run(jaxpr, weights)))


class _Scope:
    """Evaluates one jaxpr, whose values are arrays, `Weight`s or `Constant`s."""

    def __init__(self, gatherer: Gatherer, has_weight: Any, in_remat: bool = False) -> None:
        self.gatherer, self.scatter, self.has_weight = gatherer, gatherer.scatter, has_weight
        self.regathers = self.scatter is not None and not in_remat
        """Whether the backward pass must be made to gather again.

        Under `jax.checkpoint`, it does so by itself.
        """
        self.uses = collections.Counter[Weight]()
        self.gathered: dict[Weight, jax.Array] = {}
        self.keeps_whole = False
        """Whether the backward pass may keep a whole weight, or an array as large made from one."""

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return interpret(jaxpr, args, self.rule, _as_constant)

    def rule(self, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if not any(map(is_weight, args)):
            results = bind(eqn, list(map(bare, args)))
            return list(map(_labelled, results, _Varies().equation(eqn, _labels(args))))
        if remat_params(eqn):
            inner = _Scope(self.gatherer, self.has_weight, in_remat=True)
            return rebuild(
                eqn, args, lambda _, own, __: (inner.run(primitives.callee(eqn), own), {})
            )[0]
        if has(eqn, Trait.PLAIN_CALL):
            return self.run(primitives.callee(eqn), args)
        if self.scatter is None and bodies(eqn):
            alone = _as_jaxpr(eqn)
            room = self.gatherer.room if eqn.primitive is lax.scan_p else None
            if dtypes := held_dtypes(alone, args, room):
                return self.run(*self.holding(alone, args, dtypes))
        if eqn.primitive is lax.scan_p:
            return bind(eqn, [], lambda: self.scan(eqn, args))
        if (shards := without_gather(eqn, args)) is not None:
            return [
                x if is_weight(x) or is_identity(eqn) else _guarded(self.has_weight, x)
                for x in shards
            ]
        if is_weight(first := args[0]) and not any(map(is_weight, args[1:])):

            def fetch(ids: jax.Array) -> jax.Array:
                return _guarded(self.has_weight, fetch_rows(first, ids))

            if (rows := look_up(eqn, first, list(map(bare, args[1:])), fetch)) is not None:
                return [rows]
        return self.on_whole(eqn, args)

    def whole(self, x: Any) -> Any:
        if not is_weight(x):
            return bare(x)
        if x not in self.gathered:
            self.gathered[x] = _guarded(self.has_weight, all_gather(x, self.scatter))
        return self.gathered[x]

    def holding(self, jaxpr: Any, args: list[Any], dtypes: dict[int, Any]) -> tuple[Any, list[Any]]:
        """The jaxpr and its arguments, with the weights at these places cast and gathered."""
        narrower = {place: dtype for place, dtype in dtypes.items() if dtype != args[place].dtype}
        args = [x.cast_to(narrower[i]) if i in narrower else x for i, x in enumerate(args)]
        args = [self.whole(x) if i in dtypes else x for i, x in enumerate(args)]
        return (with_narrower_inputs(jaxpr, narrower) if narrower else jaxpr), args

    def on_whole(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        self.uses.update(filter(is_weight, args))
        own = {i: x for i, x in enumerate(args) if is_weight(x) and self.uses[x] <= _MOST_GATHERS}
        self.keeps_whole |= len(own) < sum(map(is_weight, args)) or _remakes_a_weight(eqn, args)
        # What has effects must not run a second time. Other libraries' backward rules may refuse
        # the cotangents that a second rule around them would pass on.
        runs_once = has_side_effects(eqn) or any(primitives.foreign_primitives(eqn))
        if runs_once or not (own and self.regathers and eqn.outvars):
            return bind(eqn, list(map(self.whole, args)))
        others = [None if i in own else self.whole(x) for i, x in enumerate(args)]

        def fn(shards: list[jax.Array], rest: Any) -> list[Any]:
            has_weight, operands = rest[0], list(rest[1])
            for (i, weight), data in zip(own.items(), shards, strict=True):
                operands[i] = _guarded(has_weight, all_gather(weight.holding(data), self.scatter))
            return bind(eqn, operands)

        return regathering(fn, [x.data for x in own.values()], (self.has_weight, others))

    def scan(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        consts, carry, xs = scan_operands(eqn, args)
        jaxpr, labels = eqn.params["jaxpr"], _Varies().equation(eqn, _labels(args))
        # A weight that every round uses whole is gathered once, before the loop.
        consts = [
            self.whole(x) if is_weight(x) and not _is_indexed(jaxpr, var) else x
            for x, var in zip(consts, open_jaxpr(jaxpr).invars, strict=False)
        ]

        def layers(x: Any) -> Any:
            """A stack of layers, described as one round sees it, and not cut along the stack."""
            if not is_weight(x) or len(x.shape) == 1:
                return self.whole(x) if is_weight(x) else x
            x = x if x.dim else recut(x, max(range(1, len(x.shape)), key=x.shape.__getitem__))
            return x.holding(x.data, x.dim - 1)

        def body(_: int, operands: list[Any], __: None) -> tuple[list[Any], Reports]:
            inner, (consts, carry, xs) = (
                _Scope(self.gatherer, self.has_weight),
                scan_operands(eqn, operands),
            )

            def run() -> list[Any]:
                results = inner.run(jaxpr, [*consts, *map(_labelled, carry, labels), *xs])
                return [*map(inner.whole, results[: len(carry)]), *map(bare, results[len(carry) :])]

            fn = traced(run)[0]
            # The scan would stack such arrays, and so hold all layers whole. Products are kept, so
            # little is computed twice.
            if inner.keeps_whole and self.regathers and not has_side_effects(eqn):
                policy = jax.checkpoint_policies.dots_saveable
                fn = jax.checkpoint(fn, prevent_cse=False, policy=policy)
            return fn(), {}

        results, _ = rebuild(eqn, [*consts, *map(self.whole, carry), *map(layers, xs)], body)
        return [y.holding(y.data, y.dim + 1) if is_weight(y) else y for y in results]


def _as_jaxpr(eqn: core.JaxprEqn) -> Any:
    """A jaxpr of this one equation."""
    types = (without_sharding(x.aval) for x in eqn.invars)
    return jax.make_jaxpr(lambda *args: bind(eqn, args))(*types)


def _remakes_a_weight(eqn: core.JaxprEqn, args: list[Any]) -> bool:
    """Whether the equation splits, rescales or rearranges a weight, and does not apply it."""
    if eqn.primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        return False
    sizes = list(map(size_of, eqn.invars))
    largest = max(size for size, x in zip(sizes, args, strict=True) if is_weight(x))
    made = sum(map(size_of, eqn.outvars))
    return largest == max(sizes) and 4 * made >= largest


def _guarded(has_weight: Any, x: jax.Array) -> jax.Array:
    return x if has_weight is None or not is_inexact(x) else finite_grad_unless(has_weight, x)


class _Varies(Dependence):
    """An analysis that labels a value 0 if it is a `Constant`, and 1 otherwise."""

    def constant(self, value: Any) -> int:
        return int(isinstance(value, jax.core.Tracer))

    def operation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        is_pure = has(eqn, Trait.FUSIBLE) or eqn.primitive is lax.iota_p
        return super().operation(eqn, [*args, int(not is_pure)])


def _labels(args: Sequence[Any]) -> list[int]:
    return [int(not isinstance(x, Constant)) for x in args]


def _labelled(value: Any, label: int) -> Any:
    return value if label else Constant(value)


def _as_constant(value: Any) -> Any:
    return _labelled(value, _Varies().constant(value))


def _is_indexed(jaxpr: Any, var: Any) -> bool:
    """Whether the jaxpr takes rows or layers of `var`, perhaps after rearranging or casting it."""
    views = {id(var)}
    for eqn in open_jaxpr(jaxpr).eqns:
        for place in (i for i, x in enumerate(eqn.invars) if id(x) in views):
            is_scan = eqn.primitive is lax.scan_p
            if eqn.primitive in (lax.gather_p, lax.dynamic_slice_p, lax.slice_p):
                return True
            if is_scan and place >= sum(scan_layout(eqn)):
                return True
            if is_scan or primitives.is_plain_call(eqn):
                inner = eqn.params["jaxpr"] if is_scan else primitives.callee(eqn)
                if _is_indexed(inner, open_jaxpr(inner).invars[place]):
                    return True
            elif has(eqn, Trait.FUSIBLE) and len(eqn.invars) == 1:
                views.update(map(id, eqn.outvars))
    return False
