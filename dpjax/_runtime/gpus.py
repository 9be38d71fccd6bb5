"""Giving each process its GPUs, and making sure that none is lost in silence."""

import os
import socket
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from dpjax._core.agreement import checksum, require_same
from dpjax._launch import visible_gpus
from dpjax._runtime import compat

_FAULTY_CUBLAS = range(120800, 130200)
_USE_THE_CPU = "To run on the CPU, set JAX_PLATFORMS=cpu."


class View(NamedTuple):
    """How one process sees its host's GPUs."""

    host: str
    installed: str
    """A checksum of the GPUs that the driver shows the process."""
    visible: str
    """Its CUDA_VISIBLE_DEVICES.

    Processes that share this, `host` and `installed` number the GPUs alike.
    """
    usable: Sequence[int] | None
    """The GPUs that it may take.

    None if JAX would look for GPUs, and the driver has listed none.
    """
    chosen: Sequence[int] = ()
    """The GPUs that the user or `dpjax run` has chosen for it."""


def settings() -> dict[str, str]:
    """The environment, with what the script has set in JAX's configuration."""
    env = dict(os.environ)
    env["JAX_PLATFORMS"] = jax.config.jax_platforms or ""
    env["JAX_PLATFORM_NAME"] = jax.config.read("jax_platform_name") or ""
    if (ids := jax.config.read("jax_cuda_visible_devices")) != "all":
        env.setdefault("JAX_LOCAL_DEVICE_IDS", ids)
    return env


def own_view(env: Mapping[str, str]) -> View:
    if not (visible_gpus.wants_gpus(env) and visible_gpus.has_cuda_plugin()):
        return View(socket.gethostname(), "", "", [])
    # NCCL takes processes with different NCCL_HOSTIDs for different hosts.
    host = socket.gethostname() + env.get("NCCL_HOSTID", "")
    installed, visible = (
        checksum(repr(visible_gpus.installed_gpus())),
        env.get("CUDA_VISIBLE_DEVICES", ""),
    )
    chosen = visible_gpus.parse_ids(env, "JAX_LOCAL_DEVICE_IDS")
    return View(host, installed, visible, visible_gpus.usable_ids(env) or None, chosen)


def share_out(views: Sequence[View]) -> list[Sequence[int]]:
    """Each rank's GPUs. Empty leaves the choice to JAX. All ranks get the same result, or error."""
    sharing = defaultdict(list)
    for rank, view in enumerate(views):
        if not view.chosen:
            sharing[view[:3], repr(view.usable)].append(rank)
    shares = [view.chosen if view.usable != [] else () for view in views]
    for ranks in sharing.values():
        for rank, share in zip(ranks, _divided(views[ranks[0]], len(ranks)), strict=True):
            shares[rank] = share
    listed = {rank: shares[rank] for rank, view in enumerate(views) if view.usable}
    _refuse_overlap(views, listed)
    if listed:
        require_same(
            {r: {"GPUs": str(len(listed.get(r, ())))} for r in range(len(views))},
            "Every process needs as many. Run `dpjax doctor` on a host that has too few, or start "
            "one process for each GPU.",
        )
    return shares


def _divided(view: View, processes: int) -> list[Sequence[int]]:
    if view.usable is None:  # If there are GPUs after all, no process may take those of another.
        return [[place] if processes > 1 else [] for place in range(processes)]
    each, left = divmod(len(view.usable), processes)
    if left:
        raise RuntimeError(
            f"{processes} processes on {view.host} share {len(view.usable)} GPUs, which do not "
            "divide among them. Start one for each GPU, or hide some with CUDA_VISIBLE_DEVICES. "
            + _USE_THE_CPU
        )
    return [view.usable[place * each : (place + 1) * each] for place in range(processes)]


def _refuse_overlap(views: Sequence[View], shares: Mapping[int, Sequence[int]]) -> None:
    owners: dict[object, int] = {}
    for rank, share in shares.items():
        for gpu in share:
            if (owner := owners.setdefault((views[rank][:3], gpu), rank)) != rank:
                raise RuntimeError(
                    f"ranks {owner} and {rank} on {views[rank].host} would both take GPU {gpu}. "
                    "Start one `dpjax run` on each host, as with --ntasks-per-node=1, or give "
                    "each process its own JAX_LOCAL_DEVICE_IDS."
                )


def hidden_peers(views: Sequence[View]) -> str | None:
    """A warning, if the driver shows different GPUs to the processes of one host."""
    seen: dict[str, str] = {}
    for view in views:
        if view.usable and seen.setdefault(view.host, view.installed) != view.installed:
            return (
                f"the processes on {view.host} cannot see each other's GPUs, so NCCL may fail or "
                "leave NVLink unused. Under Slurm, ask for --gpus-per-node, without "
                "--gpus-per-task or --gpu-bind."
            )
    return None


def take(ids: Sequence[int]) -> None:
    if ids:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, ids)))


def keep_nccl_on_loopback() -> None:
    """Makes NCCL listen on loopback, unless the user has named an interface.

    In a job on one host, it would otherwise listen on the network all the same.
    """
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME") or "lo"


def let_nccl_leave_loopback() -> None:
    """Undoes `keep_nccl_on_loopback`.

    A job of several hosts inherits that setting if a one-host program has submitted it.
    """
    if os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
        del os.environ["NCCL_SOCKET_IFNAME"]


def refuse_faulty_cublas(devices: Sequence[jax.Device]) -> None:
    """Raises if cuBLAS may corrupt results on these devices.

    Some versions free tensor memory twice when a kernel, such as NCCL's, runs beside theirs.

    JAX only logs that. Of NVIDIA's cards, those of compute capability 10 and 11 have such memory.
    """
    for device in devices:
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        if major in ("10", "11") and (version := compat.cublas_version() or 0) in _FAULTY_CUBLAS:
            raise RuntimeError(
                f"{socket.gethostname()} has cuBLAS {version // 10000}.{version // 100 % 100}, "
                f"which can corrupt results on its {device.device_kind} without an error. Install "
                "cuBLAS 13.2 or later: pip install --upgrade 'dpjax[cuda]' nvidia-cublas. If you "
                "have jax-cuda12-plugin and jax-cuda12-pjrt, uninstall those first."
            )


def refuse_fallback(env: Mapping[str, str]) -> None:
    """Raises if the host has GPUs and JAX is on the CPU, or warns if JAX has no CUDA plugin.

    JAX only logs it when CUDA fails to start, and goes on with the CPU.
    """
    if jax.default_backend() != "cpu" or not (
        visible_gpus.wants_gpus(env) and visible_gpus.installed_gpus()
    ):
        return
    has_gpus = f"{socket.gethostname()} has GPUs, and JAX is on the CPU"
    if not visible_gpus.has_cuda_plugin():
        advice = f"Install 'dpjax[cuda]'. {_USE_THE_CPU}"
        return warnings.warn(f"{has_gpus}: it has no CUDA plugin. {advice}", stacklevel=3)
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        raise RuntimeError(
            f"{has_gpus}: its CUDA plugin failed to start. JAX has logged the reason above, or "
            "does with JAX_PLATFORMS=cuda. Check that the plugin's version is jaxlib's, and that "
            "the driver is 580 or later; for an older one install 'dpjax[cuda12]'. "
            f"{_USE_THE_CPU} ({error})"
        ) from None
