"""Making a function's traces alike at all row counts, where JAX or a loop would hide that they are.

Each change here keeps the function's values, up to rounding.
"""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._core.trees import PyTree
from dpjax._jaxpr.atoms import dtype_of, size_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, constants, interpret
from dpjax._jaxpr.primitives import equations, is_plain_call, with_nested
from dpjax._jaxpr.programs import Program, flattened
from dpjax._partition.rows.rowwise import declared, is_opaque_call
from dpjax._runtime.compat import replacing

_LARGEST_SUM = 1024  # Entries of a running sum. Each round's term is stored, so it must be small.

EinsumOrders = dict[Any, list[Any]]
"""The order of products for each `einsum` of a function, by its subscripts and its number."""


@contextlib.contextmanager
def traced_alike(orders: EinsumOrders) -> Iterator[None]:
    """Around one trace. All of a function's traces share `orders`, which the first one fills."""
    repeats = collections.Counter[Any]()

    def contract_path(original: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        """The best order of an `einsum` depends on the number of rows. The first is a device's."""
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
    """With `batch_size`, the trace has a loop and a remainder. Yet `f` sees one row at a time."""
    if batch_size is None:
        return original(f, xs)
    row = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), jax.eval_shape(lambda: xs)
    )
    body = jax.make_jaxpr(f)(row)
    # The promise holds only if `f` is the same at all row counts, so its checksum goes with it.
    checksum = zlib.crc32(str(body).encode())
    for x in constants(body):
        if not (isinstance(x, jax.core.Tracer) or is_key(x)):
            checksum = zlib.crc32(np.asarray(x).tobytes(), checksum)
    return declared(lambda xs: original(f, xs, batch_size=batch_size), 0, 0, f"{checksum:x}")(xs)


def in_normal_form(jaxpr: Any) -> Any:
    """`jaxpr`, with two kinds of control flow replaced by code that can be split.

    A scan that carries nothing but sums, as a chunked cross-entropy does, becomes a map and a sum.
    A cond that only chooses other code for TPU kernels, as in `jnp.diag`, becomes its default.
    """

    def is_replaced(eqn: core.JaxprEqn) -> bool:
        return _carries_only_sums(eqn) or _is_for_tpu_kernels(eqn)

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        def body(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            return interpret(bodies(eqn)[i], operands, rule), {}

        if _carries_only_sums(eqn):
            return bind(eqn, args, lambda *args: _map_and_sum(eqn, list(args)))
        if _is_for_tpu_kernels(eqn):
            return interpret(bodies(eqn)[-1], args[1:], rule)
        if (
            is_plain_call(eqn)
            and not is_opaque_call(eqn)
            and any(map(is_replaced, with_nested(eqn)))
        ):
            return rebuild(eqn, args, body)[0]
        return bind(eqn, args)

    if not any(map(is_replaced, equations(jaxpr))):
        return jaxpr
    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, rule))(*jaxpr.in_avals)


def _is_for_tpu_kernels(eqn: core.JaxprEqn) -> bool:
    return eqn.params.get("branches_platforms") == (("mosaic",), None)


def _carries_only_sums(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is not lax.scan_p:
        return False
    carry = scan_operands(eqn, eqn.invars)[1]
    if not carry or sum(map(size_of, carry)) > _LARGEST_SUM:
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
