"""Removing differences between a function's traces that have nothing to do with its meaning.

JAX chooses the order of an `einsum` and the loops of a `lax.map` by the number of rows, and a sum
over rows may be written as a loop. The analysis of the batch axis could follow none of these.
"""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._core.trees import PyTree
from dpjax._jaxpr.atoms import dtype_of, open_jaxpr, size_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, constants, interpret, replaying
from dpjax._jaxpr.primitives import Trait, equations, has, is_plain_call, mixes_keys, with_nested
from dpjax._jaxpr.programs import Program, flattened
from dpjax._partition.rows.backward import has_backward_rule
from dpjax._partition.rows.rowwise import closure_of, declared, is_opaque_call
from dpjax._runtime.compat import replacing

_LARGEST_SUM = 1024  # Entries of a running sum. Each round's term is stored, so it must be small.

EinsumOrders = dict[Any, list[Any]]
"""The order of products for each `einsum` of a function, by its subscripts and its number."""


@contextlib.contextmanager
def traced_alike(orders: EinsumOrders) -> Iterator[None]:
    """The context of one trace. A function's traces share `orders`, which the first one fills."""
    repeats = collections.Counter[Any]()

    def contract_path(original: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        """Keeps the order of the first trace, which is the best for one part's rows."""
        if len(operands) <= 3 or not options.get("einsum_call"):
            return original(*operands, **options)
        subscripts = tuple(x if isinstance(x, str) else np.ndim(x) for x in operands)
        repeats[subscripts] += 1
        key = subscripts, repeats[subscripts]
        options["optimize"] = orders.get(key, options.get("optimize"))
        operands, products = original(*operands, **options)
        orders[key] = [product[0] for product in products]
        return operands, products

    with replacing(opt_einsum, "contract_path", contract_path), replacing(lax, "map", _map):
        yield


def _map(original: Callable[..., Any], f: Any, xs: PyTree, *, batch_size: Any = None) -> PyTree:
    """`lax.map`, declared as `rowwise` where that is certain.

    With `batch_size` it is a loop of `vmap`s and a remainder, which differ between row counts.
    """
    if batch_size is None:
        return original(f, xs)
    traces = []

    def recorded(row: PyTree) -> PyTree:
        # `f` runs as often as it would on one device, since it may count its calls, as Flax does.
        jaxpr, shapes = jax.make_jaxpr(functools.partial(f), return_shape=True)(row)
        traces.append(jaxpr)
        return replaying(jaxpr, shapes)(row)

    mapped = functools.partial(original, recorded, batch_size=batch_size)
    fn = replaying(*jax.make_jaxpr(mapped, return_shape=True)(xs))
    closures = {tuple(map(id, closure_of(own))) for own in traces}
    checksums = set(map(_checksum, traces))
    if len(checksums) != 1 or len(closures) != 1 or any(map(_sees_its_vmap, equations(traces[0]))):
        return fn(xs)
    # The promise holds only if `f` is the same at all row counts, so its checksum goes with it.
    return declared(fn, 0, 0, f"{checksums.pop():x}")(xs)


def _checksum(jaxpr: Any) -> int:
    checksum = zlib.crc32(str(jaxpr).encode())
    for x in constants(jaxpr):
        if not isinstance(x, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                values = np.asarray(jax.random.key_data(x) if is_key(x) else x)
            checksum = zlib.crc32(values.tobytes(), checksum)
    return checksum


def _sees_its_vmap(eqn: core.JaxprEqn) -> bool:
    """Whether the operation's results or gradient may depend on the other rows of its `vmap`."""
    has_own_rules = has(eqn, Trait.FOREIGN | Trait.KERNEL | Trait.CALL) and not is_plain_call(eqn)
    return has_own_rules or mixes_keys(eqn) or has_backward_rule(eqn, nested=False)


def sums_over_rows(jaxprs: Sequence[Any]) -> frozenset[int]:
    """The numbers of the scans that run over rows and carry nothing but small sums.

    A chunked cross-entropy is one. `jaxprs` are one function's traces at several row counts.
    """
    each = list(map(_scans, jaxprs))
    if len(set(map(len, each))) > 1:
        return frozenset()
    return frozenset(
        number
        for number, eqns in enumerate(zip(*each, strict=True))
        if len({eqn.params["length"] for eqn in eqns}) > 1 and all(map(_carries_only_sums, eqns))
    )


def _scans(jaxpr: Any) -> list[core.JaxprEqn]:
    """The scans that `in_normal_form` can reach, in order."""
    found = []
    for eqn in open_jaxpr(jaxpr).eqns:
        found += [eqn] if eqn.primitive is lax.scan_p else []
        for body in _rebuilt_bodies(eqn):
            found += _scans(body)
    return found


def _rebuilt_bodies(eqn: core.JaxprEqn) -> list[Any]:
    is_control_flow = eqn.primitive in (lax.scan_p, lax.cond_p) and not eqn.params.get(
        "branches_platforms"
    )
    return (
        bodies(eqn) if is_control_flow or (is_plain_call(eqn) and not is_opaque_call(eqn)) else []
    )


def in_normal_form(jaxpr: Any, sums: Collection[int]) -> Any:
    """`jaxpr`, with two kinds of control flow replaced by code that can be split.

    The scans whose numbers are in `sums` become a map and a sum. A cond that only chooses other
    code for TPU kernels, as in `jnp.diag`, becomes its default branch.
    """
    chosen = {id(eqn) for number, eqn in enumerate(_scans(jaxpr)) if number in sums}

    def is_replaced(eqn: core.JaxprEqn) -> bool:
        return (id(eqn) in chosen and _carries_only_sums(eqn)) or _is_for_tpu_kernels(eqn)

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        def body(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            return interpret(bodies(eqn)[i], operands, rule), {}

        if _is_for_tpu_kernels(eqn):
            return interpret(bodies(eqn)[-1], args[1:], rule)
        if is_replaced(eqn):
            return bind(eqn, [], lambda: _map_and_sum(eqn, args))
        if _rebuilt_bodies(eqn) and any(map(is_replaced, with_nested(eqn))):
            return bind(eqn, [], lambda: rebuild(eqn, args, body)[0])
        return bind(eqn, args)

    if not any(map(is_replaced, equations(jaxpr))):
        return jaxpr
    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, rule))(*jaxpr.in_avals)


def _is_for_tpu_kernels(eqn: core.JaxprEqn) -> bool:
    return eqn.params.get("branches_platforms") == (("mosaic",), None)


def _carries_only_sums(eqn: core.JaxprEqn) -> bool:
    carry = scan_operands(eqn, eqn.invars)[1]
    # In half precision, the order of a long sum changes its value by more than rounding.
    is_narrow = any(dtype_of(v).itemsize < 4 for v in carry)
    if not carry or is_narrow or sum(map(size_of, carry)) > _LARGEST_SUM:
        return False
    body = flattened(eqn.params["jaxpr"], is_plain_call)
    pairs = zip(scan_operands(eqn, body.invars)[1], body.outvars, strict=False)
    return all(_is_only_added_to(body, start, end) for start, end in pairs)


def _is_only_added_to(body: Program, start: Any, end: Any) -> bool:
    """Whether a chain of additions leads from `start` to `end`, and nothing else reads it."""
    readers = [eqn for eqn in body.eqns for v in eqn.invars if v is start]
    if len(readers) + sum(v is start for v in body.outvars) != 1:
        return False
    if not readers:
        return start is end
    primitive, results = readers[0].primitive, readers[0].outvars
    # A carry that starts as a Python number is cast from its weak type.
    is_cast = primitive is lax.convert_element_type_p and dtype_of(results[0]) == dtype_of(start)
    return (primitive is lax.add_p or is_cast) and _is_only_added_to(body, results[0], end)


def _map_and_sum(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    consts, first, xs = scan_operands(eqn, args)

    def terms(_: None, sliced: list[Any]) -> tuple[None, list[Any]]:
        zeros = map(jnp.zeros_like, first)
        return None, core.jaxpr_as_fun(eqn.params["jaxpr"])(*consts, *zeros, *sliced)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    stacks = lax.scan(terms, None, xs, **options)[1]
    sums = [x + stack.sum(0, dtype=stack.dtype) for x, stack in zip(first, stacks, strict=False)]
    return sums + stacks[len(first) :]
