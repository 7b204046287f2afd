"""Trains shadow models on halves of the records, and keeps what they made of each record.

Shadow models come in pairs that split the records between them, so each record is in half of them,
and more pairs can be added later. Results are stored in the order of the records' digests: a file
then shows neither which records are members nor their groups, and a shuffled data set can resume.
"""

import dataclasses
import hashlib
import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm.auto import tqdm

from tf_idp.evaluation.audit.lira import fit_statistic
from tf_idp.evaluation.audit.pool import Pool
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy import encoding
from tf_idp.privacy.plan import Plan
from tf_idp.storage.files import write_atomically

_FORMAT, _VERSION = "tf_idp.shadow", 1
_NOTICE = "NOT PRIVATE. This file is as sensitive as the records that it was computed from."

Trainer = Callable[[Any, Any], keras.Model]


@dataclasses.dataclass(frozen=True)
class Shadow:
    """One shadow model's result. `records` and `recipe` are digests of what it belongs to."""

    records: str
    recipe: str
    trained_on: Array
    statistics: Array

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, format=_FORMAT, version=_VERSION, notice=_NOTICE, **vars(self))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Shadow":
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
                arrays = {key: np.asarray(value) for key, value in file.items()}
        except (zipfile.BadZipFile, ValueError, OSError, EOFError, RuntimeError):
            raise ValueError("This shadow result is damaged or cut off.") from None
        data = {key: each.item() if each.ndim == 0 else each for key, each in arrays.items()}
        with encoding.reading(data, "shadow result", _FORMAT, _VERSION):
            chosen, values = (
                np.asarray(data["trained_on"], bool),
                np.asarray(data["statistics"], "f4"),
            )
            if chosen.ndim != 1 or chosen.shape != values.shape:
                raise ValueError("Its arrays differ in length.")
            return cls(str(data["records"]), str(data["recipe"]), chosen, values)


def recipe_of(model: keras.Model, plan: Plan | None, output: Any) -> str:
    """What can be seen of how a model was made. Stored results depend on it: never change it."""
    shapes = [list(weight.shape) for weight in model.trainable_weights]
    phases = [[each.steps, f"{each.noise_std:.3g}"] for each in plan.phases] if plan else []
    return hashlib.sha256(repr([shapes, phases, output]).encode()).hexdigest()


def shadow_results(
    pool: Pool, digests: Array, train: Trainer, count: int, folder: Path | None, recipe: str
) -> tuple[Array, Array]:
    """Each shadow model's statistics, and which records it trained on, in the pool's order."""
    pool.refuse_unstackable()
    order = np.argsort(digests, kind="stable")
    places, records = np.argsort(order), hashlib.sha256(digests[order].tobytes()).hexdigest()
    done = {} if folder is None else _resumed(folder, count, records, recipe)
    missing = [number for number in range(count) if number not in done]
    for number in tqdm(missing, "Shadow models", count, initial=len(done), unit=" models"):
        partner = done.get(number ^ 1)
        half = np.random.default_rng().permutation(len(order)) % 2 == 0
        chosen = half if partner is None else ~partner.trained_on
        statistics = _trained(pool, train, chosen[places])[order]
        done[number] = Shadow(records, recipe, chosen, statistics)
        if folder is not None:
            write_atomically(_path(folder, number), done[number].to_bytes())
    results = [done[number] for number in range(count)]
    return (
        np.array([each.statistics[places] for each in results], float),
        np.array([each.trained_on[places] for each in results]),
    )


def _trained(pool: Pool, train: Trainer, chosen: Array) -> Array:
    model = train(*pool.subset(chosen))
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"train_shadow returned a {type(model).__name__}. Return the trained, compiled model."
        )
    statistics = fit_statistic(pool.scores(model)).astype(np.float32)
    if np.isfinite(statistics).mean() < 0.5:
        raise ValueError("A shadow model's outputs are not finite. Lower its learning rate.")
    return statistics


def _path(folder: Path, number: int) -> Path:
    return folder / f"shadow-{number:04d}.npz"


def _resumed(folder: Path, count: int, records: str, recipe: str) -> dict[int, Shadow]:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Pass a folder for the shadow models' results.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    done: dict[int, Shadow] = {}
    for number in range(count):
        path = _path(folder, number)
        if not path.exists():
            continue
        try:
            shadow = Shadow.from_bytes(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: {error} Without it, that model is trained again.") from None
        if (shadow.records, shadow.recipe) != (records, recipe):
            other = (
                "other records or groups" if shadow.records != records else "another model or plan"
            )
            raise ValueError(f"{path} belongs to {other}. Pass a new folder.")
        if (
            number % 2
            and number - 1 in done
            and (shadow.trained_on == done[number - 1].trained_on).any()
        ):
            raise ValueError(
                f"{path} is from another attack than the file before it. Remove it, and let only "
                "one process at a time use the folder."
            )
        done[number] = shadow
    return done
