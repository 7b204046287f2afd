"""`models.config`: the list of models that one TF Serving process loads."""

import dataclasses
import os
import re
from pathlib import Path

import filelock
from google.protobuf import text_format

from tf_idp.serving.messages import message
from tf_idp.storage.files import write_atomically

_CONTAINER_ROOT = "/models"  # Where the tensorflow/serving image looks.
_OPENING = re.compile(r"\A(?:\s|#.*\n)*model_config_list(?:\s|#.*\n|:)*[{<](?:[ \t]*#[^\r\n]*)?")


@dataclasses.dataclass(frozen=True)
class Listing:
    """One model's entry in the `models.config` beside its folder."""

    file: Path
    name: str
    base_path: str

    @classmethod
    def of(cls, folder: Path, server_root: object) -> "Listing":
        """Raises now, before anything is exported, if the model could not be added later."""
        root = _CONTAINER_ROOT if server_root is True else server_root
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"models_config is {root!r}. Pass True, False or a folder's path.")
        root = os.fspath(root)
        if not (root.startswith("/") or "://" in root) or root.endswith(".config"):
            raise ValueError(
                f"models_config is {root!r}. Pass True, or the absolute path at which the server "
                f"will see the folder above {folder}, such as '/srv/models'."
            )
        folder = Path(os.path.normpath(folder.absolute()))  # A link keeps its own name.
        if not folder.name or ":" in folder.name:
            raise ValueError(
                f"A model is listed under its folder's name, and {folder.name!r} cannot stand in "
                "a request's address. Export to a folder whose name has no colon."
            )
        base_path = f"{root.removesuffix('/')}/{folder.name}"
        listing = cls(folder.parent / "models.config", folder.name, base_path)
        listing._updated_text()
        return listing

    def add(self) -> None:
        """Leaves all else in the file as it is: other models, version policies, comments."""
        file = self.file.resolve()
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            if (text := self._updated_text()) is None:
                return
            write_atomically(file, text.encode())

    def _updated_text(self) -> str | None:
        """`None` if the model is listed already."""
        try:
            text = self.file.read_bytes().decode("utf-8-sig") if self.file.exists() else ""
            config = text_format.Parse(text, message("ModelServerConfig"), allow_unknown_field=True)
        except (UnicodeDecodeError, text_format.ParseError) as error:
            raise self._unusable(f"cannot be read ({error})") from None
        paths = {each.name: each.base_path for each in config.model_config_list.config}
        if self.name in paths:
            if paths[self.name].rstrip("/") != self.base_path:
                raise ValueError(
                    f"{self.file} has {self.name!r} at {paths[self.name]}, but this export is for "
                    f"{self.base_path}. Pass the same root as models_config=, or edit the file."
                )
            return None
        end = "\r\n" if "\r\n" in text else "\n"
        if not re.sub(r"#.*", "", text).strip():
            text = f"{text.rstrip()}{end}model_config_list {{{end}}}{end}".lstrip()
        if not (opening := _OPENING.match(text)):
            raise self._unusable("does not start with a model_config_list")
        entry = {"name": self.name, "base_path": self.base_path, "model_platform": "tensorflow"}
        lines = text_format.MessageToString(
            message("ModelConfigList", config=[entry]), as_utf8=True, indent=2
        )
        added = f"\n{lines.rstrip()}".replace("\n", end)
        return f"{opening[0]}{added}{text[opening.end() :]}"

    def _unusable(self, reason: str) -> ValueError:
        return ValueError(f"{self.file} {reason}. Mend it, or remove it to have a new one written.")
