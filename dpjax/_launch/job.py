"""A process's place in its job, as the environment tells it."""

import dataclasses
import json
import os

_JOB = "DPJAX_JOB"
_OWNER = "DPJAX_JOB_OWNER"


@dataclasses.dataclass(frozen=True)
class Job:
    rank: int
    size: int
    coordinator: str

    def environment(self) -> dict[str, str]:
        return {_JOB: json.dumps(dataclasses.asdict(self)), _OWNER: ""}


def claim_job() -> Job | None:
    """The job that this process was started for, or None when it runs alone."""
    # A worker's children, such as a loader's, inherit its variables but are not ranks.
    if os.environ.get(_OWNER, "") not in ("", str(os.getpid())) or _JOB not in os.environ:
        return None
    os.environ[_OWNER] = str(os.getpid())
    return Job(**json.loads(os.environ[_JOB]))
