"""`read_statement`: an export's privacy statement, checked against its files. No TensorFlow."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tf_idp.privacy import encoding, statement
from tf_idp.privacy.errors import PrivacyError
from tf_idp.serving.manifest import DATA, MANIFEST, WORDS, Manifest
from tf_idp.storage.versions import latest_version, local_folder


@dataclasses.dataclass(frozen=True, repr=False)
class ExportedStatement:
    """The privacy statement of one exported version. It prints as words.

    Attributes:
        folder: The version that was read.
        text: The statement in words.
        data: The statement as JSON values.
        outputs: For each output, the `labels_only`, `top_k` and `decimals` it was exported with.
        digest: One SHA-256 digest for model and statement.
        verified: That the files were checked. It is always true, since other exports are refused.
    """

    folder: Path
    text: str
    data: Mapping[str, Any]
    outputs: Mapping[str, Mapping[str, Any]]
    digest: str
    verified: bool = True

    def __repr__(self) -> str:
        lines = [self.text]
        for name, options in self.outputs.items():
            given = [f"{k}={v}" for k, v in options.items() if v is not None and v is not False]
            if given:
                lines.append(f"Output {name!r} is served with {', '.join(given)}; ε is the same.")
        lines.append(f"The files in {self.folder} are those that this statement was written for.")
        return "\n".join([*lines, f"Digest (SHA-256, not a signature): {self.digest}"])


def read_statement(path: str | os.PathLike[str], *, digest: str | None = None) -> ExportedStatement:
    """Reads an export's privacy statement, and checks that it was written for the files beside it.

    The check finds mix-ups and damage. Whoever can write to the folder can also rewrite its
    digests, unless you pass one that you kept elsewhere.

    Args:
        path: A version folder, or the folder above it, of which the highest version is read.
        digest: The `digest` of an earlier reading, which the export must still have.

    Raises:
        PrivacyError: If there is no statement, or it was written for other files.
    """
    folder = _version_at(local_folder(path))
    manifest = _checked_manifest(folder)
    if digest is not None and str(digest).strip().lower() != manifest.digest:
        raise PrivacyError(
            f"{folder} has the digest {manifest.digest}, but {digest} was expected. "
            "It is another export, or was rewritten. Restore the one that you recorded."
        )
    if missing := [name for name in (WORDS, DATA) if not (folder / name).is_file()]:
        raise PrivacyError(
            f"{folder} lacks {' and '.join(missing)}, so no guarantee is known for it. Export the "
            "model with tf_idp.export, and copy the whole version folder."
        )
    with _naming(folder / DATA):
        data = encoding.loads((folder / DATA).read_bytes(), "privacy statement")
        with encoding.reading(data, "privacy statement", statement._FORMAT, statement._VERSION):
            pass
    with _naming(folder / WORDS):
        if not (text := (folder / WORDS).read_text("utf-8-sig")).strip():
            raise ValueError("This privacy statement is empty. Restore it from a copy.")
    return ExportedStatement(folder, text, data, manifest.outputs, manifest.digest)


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    """The user passed a folder, and would not know which of its files is at fault."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8. Copy the version again, byte for byte.") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _version_at(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass the folder that export returned.")
    # A server given this folder would load a numbered one, whatever else lies here.
    if latest := latest_version(path):
        return latest
    if any((path / name).exists() for name in ("saved_model.pb", MANIFEST, DATA)):
        return path
    models = [str(each) for each in sorted(path.iterdir()) if _holds_a_model(each)]
    remedy = f"one model's folder: {', '.join(models)}" if models else "what export returned"
    raise ValueError(f"{path} is no exported version and holds none. Pass {remedy}.")


def _holds_a_model(path: Path) -> bool:
    return os.access(path, os.R_OK) and any(path.glob("[0-9]*/saved_model.pb"))


def _checked_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        if not (folder / "saved_model.pb").exists():
            raise ValueError(f"{folder} lacks saved_model.pb. Copy the whole version folder.")
        raise PrivacyError(
            f"{folder} lacks {MANIFEST}, which ties a statement to its weights, so no guarantee "
            "is known for it. Export the model with tf_idp.export, and copy the whole version."
        )
    with _naming(folder / MANIFEST):
        manifest = Manifest.from_json((folder / MANIFEST).read_bytes())
    if differences := manifest.differences(folder):
        raise PrivacyError(
            f"The privacy statement in {folder} was not written for these files: "
            f"{'; '.join(differences)}. Do not rely on it. Copy the version again, byte for byte, "
            "or export the model again. Files of your own belong in assets.extra."
        )
    return manifest
