"""The job's secret: what a process must know to join. `credentials.py` derives keys from it."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

VARIABLE = "DPJAX_SECRET"
_FILE = "~/.dpjax/secret"
ADVICE = f"Set {VARIABLE} to one long random value on every host, or copy {_FILE} to all of them."


def find() -> str:
    """The secret, from `DPJAX_SECRET` or else from a file in the user's home.

    That file is made on first use.
    """
    if secret := _from_environment():
        return secret
    path = Path(os.path.expanduser(_FILE))
    try:
        if not _is_kept_in(path):
            # As in a container with no home. That serves the processes of one host.
            path = Path(tempfile.gettempdir(), f"dpjax-{os.getuid()}", "secret")
            path.parent.mkdir(mode=0o700, exist_ok=True)
            folder = path.parent.lstat()
            if folder.st_uid != os.getuid() or folder.st_mode & 0o077:
                raise OSError("other users have access to its folder")
            _create(path)
        secret, mode = path.read_text("utf-8-sig", "surrogateescape").strip(), path.stat().st_mode
    except OSError as error:
        raise RuntimeError(
            f"the job's secret cannot be kept in {path} ({error}). Set {VARIABLE} to one long "
            "random value for every process."
        ) from None
    if mode & 0o077:
        raise RuntimeError(f"other users have access to the job's secret. Run `chmod 600 {path}`.")
    if not secret:
        raise RuntimeError(f"the job's secret in {path} is empty. Delete the file for a new one.")
    return secret


def make_up() -> None:
    """Gives this process's children a new secret, unless the user has set one."""
    os.environ[VARIABLE] = _from_environment() or secrets.token_hex()


def _from_environment() -> str:
    return os.environ.get(VARIABLE, "").strip()


def _is_kept_in(path: Path) -> bool:
    """Whether the file exists, or could be made."""
    if not path.is_absolute():  # This user has no home.
        return False
    with contextlib.suppress(OSError):
        _create(path)
    return os.path.lexists(path)


def _create(path: Path) -> None:
    """Makes the secret's file, unless it exists.

    All of a job's processes may do this at once. The first hard link wins, and its file is whole.
    """
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
