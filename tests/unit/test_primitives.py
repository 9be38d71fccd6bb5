"""The table of primitives against the installed JAX."""

import gc
import re

import jax
import pytest
from jax.extend import core

from dpjax._jaxpr import primitives
from tests.jobs import ROOT

newest = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="an older JAX lacks some")


def test_each_primitive_has_one_entry():
    words = " ".join(primitives._TABLE).split()
    assert len(words) == len(set(words))


@newest
def test_each_name_in_the_table_exists():
    import equinox.internal  # noqa: F401
    import jax.custom_batching
    import jax.experimental.compute_on
    import jax.experimental.layout
    import jax.experimental.pallas
    import jax.experimental.xla_metadata

    assert jax.nn.dot_product_attention  # Its module makes cuDNN's primitives.
    live = {x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
    # This one is Lineax's, which only the tests of libraries import.
    assert primitives.RULES.keys() - live <= {"linear_solve"}


def test_no_interpreter_spells_a_primitives_name():
    compared = re.compile(r"""name (?:==|!=|in|not in) [({]*["']([\w-]+)""")
    for file in (ROOT / "dpjax").rglob("*.py"):
        if "primitive" in (text := file.read_text()):
            assert not set(compared.findall(text)) & primitives.RULES.keys(), file
