"""The table of primitives against the installed JAX."""

import gc
import re

import jax
import pytest
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._runtime.compat import UNEXPORTED_PRIMITIVES
from tests.jobs import ROOT

SETS = [x for x in vars(primitives).values() if isinstance(x, frozenset)]
TABLE = set().union(*SETS, primitives.REDUCTIONS, primitives.SCATTERS)
TABLE |= {primitives.STACK, primitives.UNSTACK}
UNEXPORTED = set(" ".join(UNEXPORTED_PRIMITIVES.values()).split())
newest = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="an older JAX lacks some")


@newest
def test_each_name_comes_from_a_public_object_or_is_listed_as_having_none():
    assert TABLE - set(primitives._EXPORTED.values()) <= UNEXPORTED <= TABLE


@newest
def test_the_names_without_a_public_object_exist():
    import jax.custom_batching
    import jax.experimental.layout
    import jax.experimental.pallas
    import jax.experimental.xla_metadata

    assert jax.nn.dot_product_attention  # Its module makes cuDNN's primitives.
    live = {x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
    assert UNEXPORTED - live == {"closed_call"}  # jax 0.10 has it.


def test_no_interpreter_spells_a_primitives_name():
    compared = re.compile(r"""name (?:==|!=|in|not in) [({]*["']([\w-]+)""")
    for file in (ROOT / "dpjax").rglob("*.py"):
        if "primitive" in (text := file.read_text()):
            assert not set(compared.findall(text)) & {*TABLE, *primitives._EXPORTED.values()}, file
