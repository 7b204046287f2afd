"""The file in which a ledger is kept: JSON with a checksum, always replaced as a whole."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_idp.privacy import encoding, limits

if TYPE_CHECKING:
    import filelock

_FORMAT, _VERSION = "tf_idp.ledger_file", 1
_WAIT_SECONDS = 600


def read(path: Path) -> bytes:
    try:
        if path.stat().st_size > limits.JSON_BYTES or not path.is_file():
            raise ValueError(f"{path} is a folder or too large for a ledger. Check the path.")
        return path.read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no ledger at {path}. If there was one, restore it: a new one would forget "
            "what was spent. For data that was never used, pass groups=, delta= and create=True."
        ) from None


def parse(content: bytes, path: Path) -> dict[str, Any]:
    """The file's body, once its checksum has been verified."""
    what = f"ledger file ({path})"
    try:
        data = encoding.loads(content, what)
    except ValueError as error:
        raise ValueError(
            f"The {what} is damaged, and was left as it is. Restore it from a copy: a new one "
            "would forget what was spent."
        ) from error
    with encoding.reading(data, what, _FORMAT, _VERSION):
        if data["sha256"] != _digest(_compact(data["body"])):
            raise ValueError("Its checksum does not match.")
        return dict(data["body"])


def encode(body: dict[str, Any]) -> bytes:
    text = _compact(body)
    head = _compact({"format": _FORMAT, "version": _VERSION, "sha256": _digest(text)})
    content = f'{head[:-1]},"body":{text}}}\n'.encode()
    remedy = "It could not be read back, so it takes no more entries."
    limits.require("The ledger's size in bytes", len(content), limits.JSON_BYTES, remedy)
    return content


def lock(path: Path, holder: str = "") -> "filelock.BaseFileLock":
    """The ledger's lock, or the one that shows a holder of reserved steps to be alive.

    The operating system frees either when its process ends.
    """
    import filelock  # Late, since it takes longer to import than most commands take to run.

    name = ".".join(filter(None, [path.name, holder, "lock"]))
    return filelock.FileLock(path.with_name(name), timeout=_WAIT_SECONDS, thread_local=False)


def is_alive(path: Path, holder: str) -> bool:
    """Removes a dead holder's lock file. Call it under the ledger's lock."""
    probe = lock(path, holder)
    try:
        probe.acquire(timeout=0)
    except TimeoutError:
        return True
    free(probe)
    return False


def free(held: "filelock.BaseFileLock") -> None:
    held.release()
    Path(held.lock_file).unlink(missing_ok=True)


def _compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), sort_keys=True, allow_nan=False)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
