"""Reading a checkpoint into a given layout: a whole state, or only its parameters."""

import dataclasses
import functools
import math
import operator
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dpjax._checkpoints import error_feedback, location
from dpjax._checkpoints import format as contents
from dpjax._checkpoints.directory import Directory
from dpjax._checkpoints.format import Keys, Manifest, name_of
from dpjax._checkpoints.reading import read_arrays
from dpjax._collectives.shards import flat_padded, in_shape, is_shard
from dpjax._core.agreement import checksum
from dpjax._core.checks import check_count, check_flag
from dpjax._core.dtypes import is_floating, is_key, loses_precision
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path, differences, from_paths, listing, map_named
from dpjax._execute.replicate import as_array, mesh_of
from dpjax._host.exchange import agree
from dpjax._runtime.mesh import by_rows, data_mesh, replicated, using

WantedStep = int | Literal["best"] | None
Shape = jax.ShapeDtypeStruct
_MAY_WIDEN = ("opt_state", "model_state")


def checked_step(step: Any) -> Any:
    if step is None or (isinstance(step, str) and step == "best"):
        return step
    if not hasattr(step, "__index__"):
        raise TypeError(f"step={step!r} is not valid. Pass a step's number, or 'best'.")
    return check_count("step", step if isinstance(step, int) else operator.index(step), 0)


def is_abstract(tree: PyTree) -> bool:
    return any(isinstance(x, Shape) for x in jax.tree.leaves(tree))


def _has_devices(x: Any) -> bool:
    sharding = getattr(x, "sharding", None)
    return sharding is not None and isinstance(getattr(sharding, "mesh", None), Mesh | None)


def with_shardings(tree: PyTree) -> PyTree:
    """Gives the shapes that `jax.eval_shape` made of a state the shardings that its `init` had."""
    if not is_abstract(tree):
        return tree
    if not isinstance(tree, TrainState):
        states = jax.tree.structure(tree, _is_state)
        nodes = jax.tree.leaves(tree, _is_state)
        return states.unflatten(with_shardings(x) if _is_state(x) else x for x in nodes)
    shardings, leaves = tree.origin.layout.shardings, by_path(tree)
    whole = shardings.get(".step") or replicated(data_mesh(None))
    for path, x in leaves.items():
        if isinstance(x, Shape) and not (_has_devices(x) and isinstance(x.sharding, NamedSharding)):
            leaves[path] = Shape(x.shape, x.dtype, sharding=shardings.get(path, whole))
    return from_paths(tree, leaves)


def _is_state(node: Any) -> bool:
    return isinstance(node, TrainState)


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=x.sharding), tree)


def _as_stored(x: Shape) -> Shape:
    return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding) if is_key(x) else x


def _as_used(like: Shape, array: jax.Array | None) -> jax.Array:
    """The inverse of `_as_stored`. `array` is None for an empty array, which is not stored."""
    if array is None:
        data = _as_stored(like)
        own = np.zeros(data.sharding.shard_shape(data.shape), data.dtype)
        array = jax.make_array_from_callback(data.shape, data.sharding, lambda _: own)
    if not is_key(like):
        return array
    impl = jax.random.key_impl(jnp.zeros((), like.dtype))  # `like` may be only a shape.
    return jax.random.wrap_key_data(array, impl=impl)


def _misfits(wrong: list[tuple[str, str, str]]) -> str:
    return listing(f"{name}: {was} in the checkpoint, {now} here" for name, was, now in wrong)


def load_state(
    directory: Directory, step: int, manifest: Manifest, like: TrainState, reducers: PyTree
) -> TrainState:
    """Reads a checkpoint into a `TrainState` laid out as the shapes in `like`.

    `reducers` is the reducers' state to use if the checkpoint has none.
    """
    saved = contents.without_retired(like.params, manifest)
    wide, like = like, _as_narrow_as_saved(like, saved)
    if is_fresh := not (contents.saved_types(manifest, "compression") or is_abstract(reducers)):
        like = dataclasses.replace(like, compression=None)
    on_disk = contents.keys_on_disk(like, manifest["format"])
    state = load_tree(directory, step, manifest, like, saved, on_disk)
    state = dataclasses.replace(
        state, **{name: _widened(vars(state)[name], vars(wide)[name]) for name in _MAY_WIDEN}
    )
    return dataclasses.replace(state, compression=reducers) if is_fresh else state


def load_tree(
    directory: Directory,
    step: int,
    manifest: Manifest,
    like: PyTree,
    saved: Mapping[str, str] | None = None,
    on_disk: Mapping[Keys, Keys] | None = None,
) -> PyTree:
    """Reads a checkpoint into a pytree laid out as the shapes in `like`.

    For an older format, `saved` gives the saved types and `on_disk` the saved keys.
    """
    saved = contents.saved_types(manifest) if saved is None else saved
    on_disk = on_disk or {keys: keys for keys in contents.flatten(like)}
    mesh = mesh_of(like) if _is_state(like) else data_mesh(None)
    leaves = {on_disk[keys]: x for keys, x in contents.flatten(like).items()}
    errors = {own: name_of(own) for keys, own in on_disk.items() if error_feedback.is_error(keys)}
    sides = saved, contents.types(leaves)
    if wrong := differences(*(error_feedback.for_any_devices(x, errors.values()) for x in sides)):
        raise ValueError(
            f"the checkpoint {directory.folder(step)} does not fit this state:{_misfits(wrong)}"
            "Build the same model and optimizer. To start a new run from its parameters, use "
            "dpjax.load_params and another directory."
        )
    flattened = set(manifest.get("flattened", ()))

    def to_read(keys: Keys, x: Any) -> Shape:
        dtype, size = contents.array_of(x).dtype, math.prod(x.shape)
        if keys in errors:
            return error_feedback.as_saved(saved[name_of(keys)], x)
        if is_shard(x) == (name_of(keys) in flattened):
            return _as_stored(contents.array_of(x))
        if is_shard(x):
            return Shape(x.shape, dtype, sharding=replicated(mesh))
        return Shape((size + -size % mesh.size,), dtype, sharding=by_rows(mesh))

    def to_use(keys: Keys, x: Any) -> jax.Array:
        target, array = contents.array_of(x), arrays.pop(keys, None)
        if array is None or (keys not in errors and is_shard(x) == (name_of(keys) in flattened)):
            return _as_used(target, array)
        if keys in errors:
            return error_feedback.for_mesh(array, mesh)
        with using(mesh):
            return _reshaper(target.shape, is_shard(x), target.sharding)(array)

    wanted = {keys: to_read(keys, x) for keys, x in leaves.items() if math.prod(x.shape)}
    arrays = read_arrays(directory, step, manifest, wanted)
    return jax.tree.structure(like).unflatten(to_use(*item) for item in leaves.items())


def _as_narrow_as_saved(like: TrainState, saved: Mapping[str, str]) -> TrainState:
    """`like`, with the saved dtype for each moment or statistic that was saved narrower.

    One that was saved in half precision may now be kept in float32.
    """

    def one(keys: Keys, x: Any) -> Any:
        array = contents.array_of(x)
        dtype = _saved_dtype(saved.get(name_of(keys)), Shape(x.shape, array.dtype))
        if (
            keys[0] not in _MAY_WIDEN
            or dtype is None
            or not loses_precision(array, Shape((), dtype))
        ):
            return x
        return jax.tree.map(lambda own: own.update(dtype=dtype), x)

    return jax.tree.structure(like, is_shard).unflatten(
        one(*x) for x in contents.flatten(like).items()
    )


def _widened(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, own: x if x.dtype == own.dtype else x.astype(own.dtype), tree, like
    )


@functools.cache
def _reshaper(shape: tuple[int, ...], flattens: bool, sharding: Any) -> Any:
    """A compiled conversion between a leaf's own shape and its flattened, padded form."""
    compiled = jax.jit(out_shardings=sharding)
    return compiled(lambda x: flat_padded(x, *shape) if flattens else in_shape(x, shape))


def load_params(
    directory: str | os.PathLike[str], like: PyTree, *, step: WantedStep = None, strict: bool = True
) -> PyTree:
    """A checkpoint's parameters alone, for inference or a warm start. Every process calls it.

    Args:
        directory: That of a `Checkpoints`.
        like: Parameters or `ShapeDtypeStruct`s, whose structure, shardings and floating-point
            dtypes the result takes. A shape without a sharding is replicated.
        step: A number or "best". By default the newest.
        strict: Whether the checkpoint must have exactly these leaves, in these shapes. Otherwise
            one that it lacks keeps its value in `like`, and a warning lists what differs.

    Example:
        >>> init, _ = dpjax.make_train_step(lambda w, x: w["a"] * x, optax.adam(0.1))
        >>> dpjax.Checkpoints("run").save(init({"a": 3.0}))
        >>> float(dpjax.load_params("run", {"a": jnp.zeros(())})["a"])
        3.0
    """
    found: dict[str, Any] = {}

    def prepare() -> dict[str, str]:
        if isinstance(like, TrainState):
            raise TypeError("like is a TrainState. Pass its params, or use Checkpoints.restore.")
        run = Directory(location.parsed(directory))
        if not (steps := run.choices(checked_step(step), None)):
            raise ValueError(f"{run} holds no checkpoint. Pass the directory of a Checkpoints.")
        leaves = contents.flatten({"params": map_named(as_array, like, "like")})
        found.update(run=run, step=steps[0], manifest=run.manifest(steps[0]), leaves=leaves)
        terms = {"call": "load_params", "step": steps[0], "strict": check_flag("strict", strict)}
        terms["checksum of the manifest"] = checksum(str(found["manifest"]["leaves"]))
        return {name: str(x) for name, x in terms.items()} | contents.types(leaves)

    agree(prepare, location.SHARED)
    run, number, manifest, leaves = (found[x] for x in ("run", "step", "manifest", "leaves"))
    saved = contents.saved_types(manifest, "params")
    if wide := saved.keys() & manifest.get("wide", {}).keys():
        raise ValueError(
            f"these parameters were saved as 64-bit host values:{listing(sorted(wide))}Read them "
            "with Checkpoints.restore."
        )
    fitting = {
        keys: Shape(x.shape, dtype, sharding=_sharding_for(x))
        for keys, x in leaves.items()
        if (dtype := _saved_dtype(saved.get(name_of(keys)), x)) is not None
    }
    if wrong := differences(saved, contents.types(leaves | fitting)):
        start = (
            f"the checkpoint {run.folder(number)} does not fit these parameters:{_misfits(wrong)}"
        )
        if not fitting:
            raise ValueError(
                f"{start}No leaf matches. Pass like with the structure of state.params."
            )
        if strict:
            raise ValueError(f"{start}Pass strict=False to load the others.")
        if is_abstract([x for keys, x in leaves.items() if keys not in fitting]):
            raise ValueError(f"{start}These need values in like, and not only shapes.")
        warnings.warn(f"{start}The others are loaded, and these keep their values.", stacklevel=2)
    arrays = read_arrays(
        run, number, manifest, {k: _as_stored(x) for k, x in fitting.items() if x.size}
    )

    def one(keys: Keys, given: Any) -> Any:
        if keys not in fitting:
            return given
        x, dtype = _as_used(fitting[keys], arrays.pop(keys, None)), leaves[keys].dtype
        x = x if x.dtype == dtype else _cast(name_of(keys), x, dtype)
        return np.array(x) if isinstance(leaves[keys], np.ndarray) else x

    return jax.tree.structure(like).unflatten(map(one, leaves, jax.tree.leaves(like)))


def _cast(name: str, x: jax.Array, dtype: Any) -> jax.Array:
    cast = x.astype(dtype)
    if (jnp.isfinite(x) & ~jnp.isfinite(cast)).any():
        raise ValueError(
            f"{name} holds {jnp.abs(jnp.where(jnp.isfinite(x), x, 0)).max()} in the checkpoint, "
            f"which {dtype} cannot hold. Give that leaf of like a wider dtype, such as bfloat16."
        )
    return cast


def _sharding_for(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return replicated(Mesh(jax.local_devices()[:1], ("host",)))
    if not _has_devices(x):
        return replicated(data_mesh(None))
    return x.sharding


def _saved_dtype(kind: str | None, like: Any) -> Any:
    """The dtype of the saved leaf if it can take the place of `like`, or else None."""
    if kind is None:
        return None
    name, shape = contents.parsed(kind)
    if shape != like.shape:
        return None
    if name == str(like.dtype):
        return like.dtype
    return jnp.dtype(name) if is_floating(like) and "float" in name else None
