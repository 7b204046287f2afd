"""Reads a user's file, unless it is too large."""

from pathlib import Path


def read_limited(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        # A pipe has no size, so the read is limited too.
        content = file.read(limit + 1) if path.stat().st_size <= limit else None
    if content is None or len(content) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB. Check the file.")
    return content
