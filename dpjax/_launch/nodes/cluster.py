"""What both ends of a launcher's link share. `client.py` lists the messages."""

import dataclasses

from dpjax._launch.job import startup_timeout

OWN_PORT = "Give each job its own port in --coordinator."
PING_SECONDS = 0.5
# A node that loses power closes no socket, so silence must count as loss, and soon. A launcher does
# no work that could delay its pings, and a node that is dropped by mistake comes back by itself.
SILENCE_SECONDS = 8.0


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The job as one launcher's command line describes it. `node` is that launcher's number."""

    nodes: int
    """The most nodes that may take part."""
    node: int
    host: str
    port: int
    identity: str
    max_restarts: int
    timeout: float
    least: int | None = None
    """The MIN of `--nodes MIN:MAX`. None for a fixed number."""
    devices: int = 1
    """The number of devices of each of this node's workers."""

    @property
    def is_elastic(self) -> bool:
        return self.least is not None

    @property
    def silence(self) -> float:
        """After how many seconds without a message a link counts as lost."""
        # A job of a fixed size cannot go on without the node, so it waits for the whole timeout.
        # Its watchdog, which names the rank, comes first.
        return SILENCE_SECONDS + (0 if self.is_elastic else startup_timeout(self.timeout))

    @property
    def ping_seconds(self) -> float:
        return PING_SECONDS if self.is_elastic else SILENCE_SECONDS / 2
