"""What the JSON formats share: strict parsing, versions, names and infinities."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tf_idp.privacy import limits
from tf_idp.privacy.budgets import Group, Name, NoisyCount


def dumps(data: object) -> str:
    return json.dumps(data, indent=2, allow_nan=False)


def loads(text: str | bytes, what: str) -> Any:
    if not isinstance(text, str | bytes):
        raise TypeError(f"Got a {type(text).__name__}. Pass the {what}'s JSON text.")
    limits.require(f"This {what}'s size in bytes", len(text), limits.JSON_BYTES, "Check the file.")
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")
    try:
        return _shallow(json.loads(text, object_pairs_hook=_without_repeats))
    except RecursionError:
        raise ValueError(
            f"This {what} is nested more than {limits.JSON_DEPTH} deep, which is the limit. "
            "Check the file."
        ) from None
    except ValueError as error:
        raise ValueError(
            f"This {what} is not valid JSON ({error}). Pass the whole text as it was written."
        ) from None


@contextlib.contextmanager
def reading(data: Any, what: str, format_name: str, newest: int, oldest: int = 1) -> Iterator[None]:
    """Checks a document's format and version, and explains what goes wrong in reading it."""
    if not isinstance(data, dict) or data.get("format") != format_name:
        raise ValueError(f'This is no {what}: it lacks "format": "{format_name}". Check the file.')
    version = data.get("version")
    if version not in range(oldest, newest + 1):
        is_newer = isinstance(version, int) and version > newest
        known = newest if oldest == newest else f"{oldest} to {newest}"
        raise ValueError(
            f"This {what} has format version {version!r}, and this release reads {known}. "
            + ("Upgrade tf_idp." if is_newer else "Restore it from a copy.")
        )
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        cause = f"The field {error} is missing." if isinstance(error, KeyError) else error
        raise ValueError(f"This {what} is damaged; restore it from a copy. {cause}") from None


def from_float(value: float) -> float | str:
    return "inf" if value == math.inf else value


def to_float(value: Any) -> Any:
    return math.inf if value == "inf" else value


def from_name(name: Name) -> object:
    return {"hex": name.hex()} if isinstance(name, bytes) else name


def to_name(value: Any) -> Name:
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


def groups_to_data(groups: Mapping[Name, Group]) -> list[dict[str, object]]:
    return [
        {
            "name": from_name(name),
            "epsilon": from_float(group.epsilon),
            "delta": group.delta,
            "size": group.size,
        }
        | ({"count": dataclasses.asdict(group.count)} if group.count else {})
        for name, group in groups.items()
    ]


def groups_from_data(rows: list[dict[str, Any]]) -> dict[Name, Group]:
    groups = {
        to_name(row["name"]): Group(
            epsilon=to_float(row["epsilon"]),
            size=row["size"],
            delta=row["delta"],
            count=NoisyCount(**row["count"]) if "count" in row else None,
        )
        for row in rows
    }
    if len(groups) < len(rows):
        raise ValueError("A group is listed twice.")
    return groups


def _shallow(data: Any) -> Any:
    """Returns `data`, or raises the `RecursionError` that the parser has for far deeper text."""
    level = [data]
    for _ in range(limits.JSON_DEPTH + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return data
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result
