"""A progress bar for work on many groups."""

from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def shown(groups: Collection[T], task: str) -> Iterable[T]:
    """Iterates over `groups`, with a bar on a terminal once that has taken two seconds."""
    if len(groups) <= 10:
        return groups
    from tqdm import tqdm

    return tqdm(groups, task, unit="group", delay=2, leave=False, disable=None)
