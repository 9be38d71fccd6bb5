"""A process's place in its job, from environment variables alone."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dpjax._launch.launchers import find_task

DEFAULT_TIMEOUT = 1800.0
COLUMNS = "DPJAX_COLUMNS"
"""The width that a worker may draw in, since its stderr is a pipe. 0 if there is no terminal."""
_JOB = "DPJAX_JOB"
_OWNER = "DPJAX_JOB_OWNER"
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclasses.dataclass(frozen=True)
class Job:
    rank: int
    size: int
    coordinator: str
    identity: str
    """A name that is the same in all processes of this job, and different in any other job."""
    timeout: float
    notes: str | None = None
    """The folder in which `dpjax run` expects notes from its workers."""
    is_elastic: bool = False

    def note(self, kind: str, rank: int | None = None) -> Path:
        """A file in the launcher's folder. Without a launcher, writing to it does nothing."""
        rank = self.rank if rank is None else rank
        return Path(self.notes, f"{rank}.{kind}") if self.notes else Path(os.devnull)

    def environment(self, local_ranks: Sequence[int]) -> dict[str, str]:
        own = {_JOB: json.dumps(dataclasses.asdict(self)), _OWNER: ""}
        return own | self.rank_variables(local_ranks)

    def rank_variables(self, local_ranks: Sequence[int]) -> dict[str, str]:
        """What torchrun sets, and what libraries such as WebDataset split their data by.

        `local_ranks` are the ranks on this process's host.
        """
        values = self.rank, self.size, local_ranks.index(self.rank), len(local_ranks)
        return dict(zip(_RANK_VARIABLES, map(str, values), strict=True))

    def export(self, local_ranks: Sequence[int]) -> None:
        """Sets the `rank_variables`, unless the launcher has set them for this job."""
        own = self.rank_variables(local_ranks)
        is_right = all(os.environ.get(name) == own[name] for name in ("RANK", "WORLD_SIZE"))
        if not (is_right and all(name in os.environ for name in own)):
            os.environ.update(own)


def claim_job() -> Job | None:
    """The job that this process was started for, or None when it runs alone."""
    if is_child_of_a_rank():
        return None
    if job := find_job(os.environ):
        os.environ[_OWNER] = str(os.getpid())
    return job


def adopt_job(rank: int, size: int) -> Job:
    """The `Job` of a process that has joined by itself, whatever rank the environment gives."""
    job = Job(rank, size, "its coordinator", "", default_timeout(os.environ))
    if _JOB in os.environ and not is_child_of_a_rank():
        job = dataclasses.replace(Job(**json.loads(os.environ[_JOB])), rank=rank, size=size)
    os.environ[_OWNER] = str(os.getpid())
    return job


def is_child_of_a_rank() -> bool:
    """Whether a rank started this process, as it does a loader's worker.

    Such a process inherits the rank's variables but is not a rank.
    """
    return os.environ.get(_OWNER, "") not in ("", str(os.getpid()))


def own_note(kind: str) -> Path:
    """This worker's file in its launcher's folder (see `faults.py`), or else /dev/null."""
    job = _launched_job()
    return job.note(kind) if job else Path(os.devnull)


def is_elastic() -> bool:
    job = _launched_job()
    return bool(job and job.is_elastic)


def _launched_job() -> Job | None:
    """The job of a worker of `dpjax run`."""
    return find_job(os.environ) if _JOB in os.environ and not is_child_of_a_rank() else None


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text.strip()) or not 1 <= float(text) <= 1e6:
        raise ValueError(f"the timeout {text!r} is not a number of seconds from 1 to 1000000")
    return float(text)


def default_timeout(env: Mapping[str, str]) -> float:
    return seconds(env["DPJAX_TIMEOUT"]) if env.get("DPJAX_TIMEOUT") else DEFAULT_TIMEOUT


def startup_timeout(timeout: float) -> float:
    """How long to wait for others to start. Importing JAX alone can outlast a short timeout."""
    return max(timeout, 10)


def storage_timeout(timeout: float) -> float:
    """How long one process may keep the others waiting at a checkpoint."""
    return max(timeout, DEFAULT_TIMEOUT)


def find_job(env: Mapping[str, str]) -> Job | None:
    if _JOB in env:
        return Job(**json.loads(env[_JOB]))
    if task := find_task(env):
        return Job(task.rank, task.size, task.coordinator, task.identity, default_timeout(env))
    return None
