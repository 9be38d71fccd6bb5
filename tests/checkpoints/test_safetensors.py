"""Models go in and out of safetensors in shards. The oracle is the safetensors package itself."""

import errno
import json
import os
import pathlib
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import PartitionSpec as P

import dpjax
from dpjax._safetensors import folder as layout
from tests.oracle import normal

pytestmark = pytest.mark.everywhere
INDEX = "model.safetensors.index.json"
ROWS = 48  # The devices of every job in the tests divide it.


@pytest.fixture
def folder(tmp_path):
    yield dpjax.host.broadcast_object(tmp_path / "a [model]")
    dpjax.host.barrier()


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(layout, "_LEAST_BYTES", 1)


def on_main(fn, *args):
    dpjax.host.barrier()
    if dpjax.init().is_main:
        fn(*args)
    dpjax.host.barrier()


def layers(seed=0, count=3):
    return {f"layers.{i}.weight": normal(seed + i, ROWS, 24) for i in range(count)}


def every_kind():
    return layers() | {
        "bfloat16": normal(5, ROWS, 16).astype(jnp.bfloat16),
        "odd rows": normal(6, 37, ROWS).astype(np.float16),
        "odd": normal(7, 31, 29),
        "int8": (10 * normal(8, ROWS, 32)).astype(np.int8),
        "int64": np.arange(ROWS * 16).reshape(ROWS, 16),
        "counter": np.array(7),
        "scalar": np.array(1.5, jnp.bfloat16),
        "mask": normal(9, 5) > 0,
        "empty": np.zeros((0, 4), np.float32),
    }


def publish(folder, tensors, files=1):
    """Writes a model without dpjax."""

    def write():
        folder.mkdir(exist_ok=True)
        names = [f"part-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
        names = names if files > 1 else ["model.safetensors"]
        weight_map = {key: names[i % files] for i, key in enumerate(tensors)}
        for name in names:
            own = {key: x for key, x in tensors.items() if weight_map[key] == name}
            safetensors.numpy.save_file(own, folder / name)
        if files > 1:
            (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    on_main(write)


def stored(folder):
    """Reads a model without dpjax, by the rule of transformers."""
    if (folder / "model.safetensors").exists():
        return safetensors.numpy.load_file(folder / "model.safetensors")
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return {key: safetensors.numpy.load_file(folder / x)[key] for key, x in weight_map.items()}


def assert_holds(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, x in tensors.items():
        assert x.shape == expected[name].shape, name
        if isinstance(x, np.ndarray):
            assert x.dtype == expected[name].dtype, name
            assert x.tobytes() == expected[name].tobytes(), name
            continue
        assert x.dtype == jax.dtypes.canonicalize_dtype(expected[name].dtype), name
        for shard in x.addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[name][shard.index], name)


def is_split(x):
    return x.addressable_data(0).size * jax.device_count() == x.size


@pytest.mark.parametrize("files", [3, 1])
def test_every_kind_of_tensor_loads_and_the_large_ones_in_shards(folder, files):
    publish(folder, expected := every_kind(), files)
    tensors = dpjax.load_safetensors(folder)
    assert_holds(tensors, expected)
    whole = {name for name, x in tensors.items() if x.is_fully_replicated}
    assert whole == {"odd", "counter", "scalar", "mask", "empty"}
    assert tensors["int8"].sharding.spec == P("data")
    assert tensors["odd rows"].sharding.spec == P(None, "data")


def test_a_process_reads_only_its_own_bytes(folder, small_files):
    publish(folder, expected := {name: normal(0, ROWS, 2048) for name in "abcd"})
    counts = []

    def listen(name, value, **_):
        counts.append(value if name.endswith("safetensors/bytes_read") else 0)

    jax.monitoring.register_scalar_listener(listen)
    try:
        assert_holds(dpjax.load_safetensors(folder), expected)
    finally:
        jax.monitoring.unregister_scalar_listener(listen)
    assert sum(counts) * dpjax.init().size == sum(x.nbytes for x in expected.values())


@pytest.mark.parametrize("is_large", [True, False])
def test_every_kind_of_tensor_is_exported(folder, is_large, request):
    publish(folder, expected := every_kind())
    tensors = dpjax.load_safetensors(folder)
    if is_large:
        request.getfixturevalue("small_files")
    expected |= {name: expected[name].astype(np.int32) for name in ("int64", "counter")}
    own = normal(dpjax.init().rank, 3, 5)
    tensors |= {"tied": tensors["bfloat16"], "view": own.T, "local": jnp.asarray(own)}
    expected |= {"tied": expected["bfloat16"], "view": normal(0, 3, 5).T, "local": normal(0, 3, 5)}
    tensors["wide"] = expected["wide"] = np.int64(2**40)

    dpjax.save_safetensors(output := folder / "new" / "export", tensors)
    assert_holds(stored(output), expected)
    assert (output / INDEX).exists() == is_large
    on_main((folder / "usual").touch)
    for file in output.glob("*.safetensors"):
        assert file.stat().st_mode == (folder / "usual").stat().st_mode
        assert safetensors.safe_open(file, "numpy").metadata() == {"format": "pt"}
    if is_large:
        total = json.loads((output / INDEX).read_text())["metadata"]["total_size"]
        assert total == sum(x.nbytes for x in expected.values())


@pytest.mark.slow
def test_float8_goes_out_and_in(folder):
    expected = {"w": normal(0, ROWS, 8).astype(jnp.float8_e4m3fn)}
    dpjax.save_safetensors(folder, expected)
    dpjax.save_safetensors(folder, dpjax.load_safetensors(folder))
    assert_holds(dpjax.load_safetensors(folder), expected)


@pytest.mark.parametrize("shard_params", [True, 2])
@pytest.mark.filterwarnings("ignore:.*groups")
def test_converted_arrays_stay_sharded_into_init_and_out_again(folder, shard_params):
    if jax.device_count() % shard_params:
        pytest.skip("the groups do not divide the devices")
    publish(folder, expected := {k: x.astype(jnp.bfloat16) for k, x in layers().items()})
    tensors = dpjax.load_safetensors(folder)
    stacked = jnp.stack([x.T for x in tensors.values()]).astype(jnp.float32)
    assert is_split(stacked)
    init, _ = dpjax.make_train_step(None, optax.sgd(1), shard_params=shard_params)
    weights = init({"w": stacked}).params["w"]
    assert not weights.is_fully_replicated
    tensors = {name: weights[i].T.astype(jnp.bfloat16) for i, name in enumerate(tensors)}
    assert not any(x.is_fully_replicated for x in tensors.values())
    dpjax.save_safetensors(folder / "export", tensors)
    assert_holds(stored(folder / "export"), expected)


def test_a_cache_of_links_loads_and_an_export_leaves_its_blobs_alone(folder):
    publish(folder, layers(), files=2)
    snapshot = folder / "snapshot"

    def link():
        files = list(folder.iterdir())
        snapshot.mkdir()
        for number, file in enumerate(files):
            file.rename(folder / f"blob{number}")
            (snapshot / file.name).symlink_to(f"../blob{number}")

    on_main(link)
    blobs = {file: file.read_bytes() for file in folder.glob("blob*")}
    assert_holds(dpjax.load_safetensors(snapshot), layers())
    assert_holds(dpjax.load_safetensors(snapshot / INDEX), layers())
    dpjax.save_safetensors(snapshot, layers(5))
    assert_holds(stored(snapshot), layers(5))
    assert {file: file.read_bytes() for file in blobs} == blobs


def test_a_path_with_the_suffix_is_one_file(folder, small_files):
    dpjax.save_safetensors(folder / "adapter_model.safetensors", layers())
    assert_holds(dpjax.load_safetensors(folder), layers())
    publish(folder, layers(5))
    dpjax.save_safetensors(folder / "adapter_model.safetensors", layers(9))
    assert_holds(safetensors.numpy.load_file(folder / "adapter_model.safetensors"), layers(9))
    assert_holds(dpjax.load_safetensors(folder), layers(5))


SECOND = "part-00002-of-00002.safetensors"


def reindexed(name, file):
    def change(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"][name] = file
        index["weight_map"] = {key: x for key, x in index["weight_map"].items() if x}
        (folder / INDEX).write_text(json.dumps(index))

    return change


def replaced_by(**tensors):
    return lambda folder: safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def two_models(folder):
    shutil.copy(folder / SECOND, folder / "other.safetensors")
    (folder / INDEX).rename(folder / "one.safetensors.index.json")


DAMAGE = [
    (lambda x: os.truncate(x / SECOND, 1000), f"{SECOND} is truncated"),
    (lambda x: os.truncate(x / SECOND, 0), f"{SECOND} is truncated"),
    (lambda x: (x / SECOND).write_text("version 1\noid sha256:0\n"), "git lfs pull"),
    (lambda x: (x / SECOND).unlink(), f"lacks these files:\n.*{SECOND}"),
    (lambda x: (x / INDEX).unlink(), f"has no {INDEX}"),
    (lambda x: (x / INDEX).write_text("{"), "cannot be read as an index"),
    (lambda x: (x / INDEX).write_text('{"weight_map": []}'), "cannot be read as an index"),
    (lambda x: (x / INDEX).write_text('{"weight_map": {}}'), "names no tensors"),
    (reindexed("head", SECOND), f"wrong about .*{SECOND}:\n  head is only in the index"),
    (reindexed("layers.2.weight", None), "layers.2.weight is only in the file"),
    (reindexed("head", f"../a [model]/{SECOND}"), "puts head in .* inside its folder"),
    (reindexed("head", f"/{SECOND}"), "puts head in .* inside its folder"),
    (two_models, "several models"),
    (shutil.rmtree, "does not exist"),
    (lambda x: [file.unlink() for file in x.iterdir()], "holds no .safetensors file"),
    (replaced_by(ids=np.array([2**40])), "ids in .* holds the int64 value 1099511627776"),
    (replaced_by(z=np.zeros(2, np.complex64)), "cannot read .*model.safetensors.*C64"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_model_is_named(folder, damage, message):
    publish(folder, layers(), files=2)
    on_main(damage, folder)
    with pytest.raises(ValueError, match=message):
        dpjax.load_safetensors(folder)


def deleted():
    x = jnp.ones(2)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"dense": {"w": np.ones(2)}}, r"tensors\['dense'\] is a dict.*flat dict"),
        (lambda: {}, "Pass a dict"),
        (lambda: [np.ones(2)], "Pass a dict"),
        (lambda: {("a", "b"): np.ones(2)}, "another name"),
        (lambda: {"__metadata__": np.ones(2)}, "another name"),
        (lambda: {"key": jax.random.key(0)}, "which safetensors lacks"),
        (lambda: {"w": jnp.ones(2, jnp.int4)}, "int4, which safetensors lacks"),
        (lambda: {"w": deleted()}, r"tensors\['w'\] was donated"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_anything_is_written(folder, make, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        dpjax.save_safetensors(folder, make())
    assert not folder.exists()


def test_a_url_and_a_trace_are_refused(folder):
    with pytest.raises(ValueError, match="not a path on a file system"):
        dpjax.save_safetensors(pathlib.Path("gs://bucket/model"), layers())
    if dpjax.init().size == 1:
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(lambda: dpjax.load_safetensors(folder))()
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(lambda x: dpjax.save_safetensors(folder, {"x": x}))(1.0)


def test_an_export_replaces_the_earlier_model_and_nothing_else(folder, small_files):
    publish(folder, layers(), files=2)
    others = {"config.json", "adapter_model.safetensors"}
    on_main(lambda: [(folder / name).write_text(name) for name in others])
    on_main((folder / ".dpjax-export-killed").mkdir)
    for seed, count in enumerate([3, 3, 3, 2, 1, 1, 2], 1):
        dpjax.save_safetensors(folder, layers(seed, count))
        dpjax.host.barrier()
        assert_holds(stored(folder), layers(seed, count))
        own = set(os.listdir(folder)) - others
        assert len(own) == (count + 1 if count > 1 else 1), own
        assert all((folder / name).read_text() == name for name in others)
        dpjax.host.barrier()


@pytest.mark.parametrize("kept", ["base.safetensors.index.json", f"{INDEX}.bak"])
def test_a_model_whose_index_was_renamed_is_kept(folder, small_files, kept):
    dpjax.save_safetensors(folder, layers())
    on_main((folder / INDEX).rename, folder / kept)
    files = {file: file.read_bytes() for file in folder.iterdir()}
    for seed in (5, 10, 15):
        dpjax.save_safetensors(folder, layers(seed))
        assert_holds(stored(folder), layers(seed))
        assert {file: file.read_bytes() for file in files} == files
        assert len(os.listdir(folder)) == 2 * len(files)


def test_jobs_may_export_different_files_into_one_folder_at_once(folder, monkeypatch):
    if dpjax.init().size > 1:
        pytest.skip("the second job is played by process 0 alone")

    def write_while_another_job_exports(*args):
        monkeypatch.undo()
        safetensors.numpy.save_file(*args)
        dpjax.save_safetensors(folder / "b.safetensors", layers(5))
        dpjax.save_safetensors(folder, layers(9))

    (folder / ".dpjax-export-a.safetensors-killed").mkdir(parents=True)
    monkeypatch.setattr(safetensors.numpy, "save_file", write_while_another_job_exports)
    dpjax.save_safetensors(folder / "a.safetensors", layers())
    assert_holds(safetensors.numpy.load_file(folder / "a.safetensors"), layers())
    assert sorted(os.listdir(folder)) == [f"{x}.safetensors" for x in ("a", "b", "model")]


@pytest.mark.parametrize(("before", "after"), [(3, 3), (1, 3), (3, 1), (1, 1)])
def test_the_folder_holds_a_whole_model_wherever_an_export_fails(
    folder, small_files, monkeypatch, before, after
):
    """The disk fails at the first of its operations, then at the second, and so on."""
    dpjax.save_safetensors(folder, old := layers(0, before))
    files, new, left = sorted(os.listdir(folder)), layers(5, after), [0]

    def failing(fn):
        def call(*args):
            left[0] -= 1
            # What a reader finds now is also what a kill would leave.
            assert_holds(stored(folder), old)
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return fn(*args)

        return call

    monkeypatch.setattr(safetensors.numpy, "save_file", failing(safetensors.numpy.save_file))
    monkeypatch.setattr(pathlib.Path, "replace", failing(pathlib.Path.replace))
    operations = 2 * after + (after > 1)
    for left[0] in range(operations):
        with pytest.raises((OSError, RuntimeError), match="No space left"):
            dpjax.save_safetensors(folder, new)
        dpjax.host.barrier()
        assert sorted(os.listdir(folder)) == files
        assert_holds(stored(folder), old)
        dpjax.host.barrier()
    left[0] = operations
    dpjax.save_safetensors(folder, new)
    assert_holds(stored(folder), new)


@pytest.mark.several
def test_a_fault_on_one_process_is_raised_on_all(folder, monkeypatch):
    world = dpjax.init()
    publish(folder, layers())
    publish(folder / "tuned", layers(5))
    publish(folder / "copy", layers())
    with pytest.raises(ValueError, match="on rank 1: .*absent does not exist"):
        dpjax.load_safetensors(folder / "absent" if world.rank == 1 else folder)
    with pytest.raises(ValueError, match="checksum(.|\n)*must load the same model"):
        dpjax.load_safetensors(folder / "tuned" if world.rank == 1 else folder)
    with pytest.raises(ValueError, match=re.escape("tensors['layers.2.weight']")):
        dpjax.save_safetensors(folder, layers(count=2 + (world.rank == 1)))

    def unreadable(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        if world.rank == 1:
            patch.setattr(jax, "make_array_from_single_device_arrays", unreadable)
        with pytest.raises(RuntimeError, match="on rank 1: .*Input/output error"):
            dpjax.load_safetensors(folder)
    tensors = dpjax.load_safetensors(folder / "copy" if world.rank == 1 else folder)
    assert_holds(tensors, layers())
    # Orbax numbers its barriers, and the processes must still agree on the numbers.
    dpjax.Checkpoints(folder / "run").save(tensors, step=1)
