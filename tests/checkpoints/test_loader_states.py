"""Loaders' states are stored as data, and restoring one runs no code."""

import base64
import collections
import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dpjax
from dpjax._data.loader_states import from_json, from_pickle, to_json
from tests.jobs import ROOT
from tests.released import loaders

dtypes = arrays.integer_dtypes(endianness="=") | arrays.floating_dtypes(endianness="=")
keys = st.integers() | st.text(max_size=5) | st.binary(max_size=5)
leaves = keys | st.none() | st.booleans() | st.floats() | arrays.arrays(dtypes, (2, 3))
states = st.recursive(
    leaves | dtypes.flatmap(arrays.from_dtype) | st.sets(st.integers(0, 7)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
        | st.lists(inner, max_size=3).map(lambda x: collections.deque(x, 5))
    ),
    max_leaves=8,
)


@given(states, st.sampled_from([4, 5]))
def test_a_state_comes_back_as_it_was(state, protocol):
    assert repr(from_json(json.loads(json.dumps(to_json(state))))) == repr(state)
    assert repr(from_pickle(pickle.dumps(state, protocol))) == repr(state)


def test_a_state_that_is_no_data_is_refused_at_once(tmp_path):
    class Loader(list):
        load_state_dict = None

        def state_dict(self):
            return {"random": [np.random.default_rng(0)]}

    with pytest.raises(TypeError, match=r"state\[0\]\['random'\]\[0\] is a Generator"):
        dpjax.Checkpoints(tmp_path, data=dpjax.shard_batches(Loader()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", loaders.LOADERS)
def test_the_loaders_of_format_2_resume_and_go_on_in_format_3(tmp_path, name):
    pytest.importorskip(name.partition("-")[0])
    folder = shutil.copytree(ROOT / "tests/fixtures/format2-loaders" / name, tmp_path / "run")
    (first, _), (rest, counts) = loaders.run(folder, name, 2), loaders.run(folder, name)
    assert first + rest == loaders.run(None, name)[0][6:] and counts == [2] * 12


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_pickle_of_format_2_runs_no_code(tmp_path, is_inner):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pytest.importorskip("grain")
    folder = shutil.copytree(ROOT / "tests/fixtures/format2-loaders/grain", tmp_path / "run")
    manifest = json.loads((file := folder / "3/manifest/metadata").read_text())
    own = (0, pickle.dumps(MakesAFolder()), {}, {}) if is_inner else MakesAFolder()
    manifest["data"]["processes"] = [base64.b64encode(pickle.dumps(own)).decode()]
    file.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="pickled posix.mkdir"):
        loaders.run(folder, "grain")
    assert not (tmp_path / "made").exists()
