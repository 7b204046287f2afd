"""What the commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tf_idp.privacy import limits
from tf_idp.privacy.plan import Plan
from tf_idp.storage.reading import read_limited

REFUSED, BAD_INPUT = 1, 2
Formatter = argparse.RawDescriptionHelpFormatter


class Result(NamedTuple):
    """What a command prints, without and with `--json`, and its exit status."""

    words: str
    data: Any
    status: int = 0


def add_command(
    commands: Any,
    name: str,
    run: Callable[[argparse.Namespace], Result],
    summary: str,
    *examples: str,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="\n  ".join(["examples:", *examples]),
        formatter_class=Formatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of words")
    parser.set_defaults(run=run)
    return parser


def read_plan(path: Path) -> Plan:
    content = read_limited(path, limits.JSON_BYTES)
    try:
        return Plan.from_json(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def has_format(path: Path, name: str) -> bool:
    """Whether the file starts as one of the library's JSON formats does."""
    with path.open("rb") as file:
        first = re.search(rb'"format"\s*:\s*"([\w.]+)"', file.read(200).replace(b"\0", b""))
    return first is not None and first[1].decode() == name
