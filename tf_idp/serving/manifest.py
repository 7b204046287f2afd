"""The stored format `tf_idp.export`: which files a statement was written for, and what they answer.

Claim: if `differences` finds none, the graph, weights, assets and statement are byte for byte those
that the manifest was written beside, short of a SHA-256 collision.

Argument: both sides hash every file that a loader may read, and the two sets of names must be equal
too. The manifest is not signed, so this says nothing of who wrote it or how the model was trained.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_idp.privacy import arguments, encoding

EXTRA = "assets.extra"
WORDS, DATA = f"{EXTRA}/privacy_statement.txt", f"{EXTRA}/privacy_statement.json"
MANIFEST = f"{EXTRA}/export.json"
_FORMAT, _VERSION = "tf_idp.export", 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What an export records of itself.

    Attributes:
        sha256: The digest of each file, by its path within the version.
        outputs: For each output, its `labels_only`, `top_k` and `decimals`.
    """

    sha256: Mapping[str, str]
    outputs: Mapping[str, Mapping[str, Any]]

    @property
    def digest(self) -> str:
        """One digest for all of it, however the JSON is laid out."""
        text = json.dumps([self.sha256, self.outputs], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    def differences(self, folder: Path) -> list[str]:
        found = digests(folder)
        return [
            *(f"{name} is missing" for name in self.sha256 if name not in found),
            *(f"{name} was added" for name in found if name not in self.sha256),
            *(f"{name} has changed" for name, d in found.items() if self.sha256.get(name, d) != d),
        ]

    def to_json(self) -> str:
        return encoding.dumps({"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        data = encoding.loads(text, "export manifest")
        with encoding.reading(data, "export manifest", _FORMAT, _VERSION):
            outputs = {name: _options(each) for name, each in dict(data["outputs"]).items()}
            return cls(dict(data["sha256"]), outputs)


def digests(folder: Path) -> dict[str, str]:
    """Of the statement and the model's files. Links are followed, as a loader would."""

    def fail(error: OSError) -> None:
        raise error

    found = {}
    for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            if _is_covered(name) and path.is_file():
                with path.open("rb") as file:
                    found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return dict(sorted(found.items()))


def _options(stored: Any) -> dict[str, Any]:
    if not isinstance(stored["labels_only"], bool):
        raise TypeError("labels_only is neither true nor false.")
    return {"labels_only": stored["labels_only"]} | {
        key: None if stored[key] is None else arguments.count(key, stored[key], least=0)
        for key in ("top_k", "decimals")
    }


def _is_covered(name: str) -> bool:
    """Operators put their own files into `assets.extra`, and file managers leave theirs about."""
    last = name.rpartition("/")[2]
    is_litter = last in (".DS_Store", "Thumbs.db", "desktop.ini") or last.startswith("._")
    return name in (WORDS, DATA) or not (is_litter or name.startswith(f"{EXTRA}/"))
