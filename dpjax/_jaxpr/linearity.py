"""How a value depends on some sums and on the row count.

Two questions need this. A result that is a mean can be computed by each device on its own rows and
then averaged. And a backward rule that is linear in its cotangent gives the same gradient whether
it sees that cotangent whole, scaled, or one device's part at a time.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import atoms_of, is_kind
from dpjax._jaxpr.control_flow import Analysis
from dpjax._jaxpr.primitives import Trait, has, rule_of


class Form(enum.Enum):
    """The form of a value. S is the sums, n the row count, and a and b depend on neither."""

    ZERO = "0"
    CONSTANT = "a"
    LINEAR = "a·S"
    COUNT = "a·n"
    INVERSE = "a/n"
    MEAN = "a·S/n + b"
    OTHER = "anything"


_FIXED = (Form.ZERO, Form.CONSTANT)


def form_of_constant(value: Any) -> Form:
    known = isinstance(value, int | float) or not (isinstance(value, jax.Array) or np.ndim(value))
    # The gradient of an integer has the dtype float0, which compares with nothing.
    known = known and value is not None and getattr(value, "dtype", None) != jax.dtypes.float0
    return Form.ZERO if known and value == 0 else Form.CONSTANT


def added(a: Form, b: Form) -> Form:
    if a is b or Form.ZERO in (a, b):
        return b if a is Form.ZERO else a
    return Form.MEAN if {a, b} == {Form.MEAN, Form.CONSTANT} else Form.OTHER


def _multiplied(a: Form, b: Form) -> Form:
    if Form.OTHER in (a, b):  # Even times zero: on a part of the rows it may be 0/0.
        return Form.OTHER
    if Form.ZERO in (a, b):
        return Form.ZERO
    if Form.CONSTANT in (a, b):
        return b if a is Form.CONSTANT else a
    return Form.MEAN if {a, b} == {Form.LINEAR, Form.INVERSE} else Form.OTHER


def form_of(eqn: core.JaxprEqn, args: Sequence[Form]) -> Form:
    """The form of the results of an operation that calls no jaxpr."""
    if has(eqn, Trait.ADDS | Trait.IDENTITY):
        return functools.reduce(added, args)
    if has(eqn, Trait.BILINEAR):
        return _multiplied(*args)
    if eqn.primitive is lax.div_p and is_kind(eqn.outvars[0], jnp.inexact):
        inverses = dict.fromkeys(_FIXED, Form.CONSTANT) | {Form.COUNT: Form.INVERSE}
        return _multiplied(args[0], inverses.get(args[1], Form.OTHER))
    if has(eqn, Trait.SELECTS) and args[0] in _FIXED:
        return functools.reduce(added, args[1:])
    scatters = has(eqn, Trait.SCATTERS) and (
        rule_of(eqn).op == "sum" or eqn.primitive is lax.scatter_p
    )
    if scatters and args[1] in _FIXED:
        return added(args[0], args[2])
    if eqn.primitive is lax.dynamic_update_slice_p and all(x in _FIXED for x in args[2:]):
        return added(*args[:2])
    linear = has(eqn, Trait.LINEAR)
    if eqn.primitive is lax.convert_element_type_p:
        integers = all(is_kind(v, jnp.integer) for v in atoms_of(eqn))
        linear = integers or is_kind(eqn.outvars[0], jnp.inexact)
    if linear and all(x in _FIXED for x in args[1:]):
        return args[0]
    return Form.CONSTANT if all(x in _FIXED for x in args) else Form.OTHER


class Forms(Analysis[Form]):
    def constant(self, value: Any) -> Form:
        return form_of_constant(value)

    def join(self, a: Form, b: Form) -> Form:
        return added(a, b)

    def chosen_by(self, condition: Form, value: Form) -> Form:
        return value if condition in _FIXED else Form.OTHER

    def operation(self, eqn: core.JaxprEqn, args: list[Form]) -> list[Form]:
        if has(eqn, Trait.IDENTITY):
            return args
        return [form_of(eqn, args)] * len(eqn.outvars)
