"""One training run, and its record on disk."""

import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

import tf_idp
from benchmarks.quality.tasks import Task

DELTA = 1e-5
STEEP = "+steep"  # Marks a method whose INO keeps only the highest losses, with longer steps.
CORRECTED = ("default", "corrected")  # Plain `calibrate`, for the task's groups and for one group.
# For each held-out half, [right, all] for each class; and each class's summed test log loss.
Counts = dict[str, list[Any]]


@dataclasses.dataclass(frozen=True)
class Trial:
    task: Task
    method: str
    ino: bool
    clip_norm: float
    seed: int

    @functools.cached_property
    def plan(self) -> tf_idp.Plan:
        data, groups = self.task.data, self.task.groups
        shared = {"delta": DELTA, "batch_size": data.batch_size, "l2_norm_clip": self.clip_norm}
        if self.method == "sequential":
            return _one_after_another(groups, data.steps, shared)
        if self.method in ("uniform", "corrected"):  # As one group, so that tasks share the run.
            groups = {0: tf_idp.Group(epsilon=self.task.epsilons[0], size=sum(self.task.sizes))}
        method, _, balance = self.method.removesuffix(STEEP).partition("=")
        options = {"balance": float(balance)} if balance else {}
        if method not in CORRECTED:
            options |= {"method": method, "correction": 0}
        return tf_idp.calibrate(groups, steps=data.steps, **shared, **options)

    @property
    def importance(self) -> tf_idp.BetaTail | None:
        if self.method.endswith(STEEP):
            return tf_idp.BetaTail(fraction=1, alpha=16, beta=1)
        return tf_idp.BetaTail() if self.ino else None

    @property
    def learning_rate(self) -> float:
        return self.task.data.learning_rate * (3 if self.method.endswith(STEEP) else 1)

    @property
    def key(self) -> str:
        """Changes with the plan and the settings, so that no stale result is reused."""
        data = self.task.data
        classes = self.task.classes if len(self.plan.groups) > 1 else ()
        settings = repr((self.plan, classes, self.importance, self.learning_rate, self.seed))
        return f"{data.name}-{hashlib.sha256(settings.encode()).hexdigest()[:16]}"

    @property
    def about(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("method", "ino", "clip_norm", "seed")}

    def run(self) -> Counts:
        """The seed sets the starting weights. Sampling and noise are secret, as always."""
        data = self.task.data
        (x, y), (held_x, held_y) = data.load()
        keras.utils.clear_session()
        keras.utils.set_random_seed(self.seed)
        model = data.make_model()
        optimizer = tf_idp.IndividualizedDPKerasSGD(
            self.plan, importance=self.importance, learning_rate=self.learning_rate, momentum=0.9
        )
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        membership = self.task.membership(y) if len(self.plan.groups) > 1 else None
        batches = tf_idp.PoissonBatches((x, y), self.plan, membership, transform=data.transform)
        model.fit(batches, verbose=0)

        inputs = data.transform(held_x, held_y)[0] if data.transform else held_x
        logits = model.predict(inputs, batch_size=1000, verbose=0)
        right = logits.argmax(axis=1) == held_y
        losses = -special.log_softmax(logits, axis=1)[np.arange(len(held_y)), held_y]
        by_class = np.bincount(*(np.array_split(each, 2)[1] for each in (held_y, losses)))
        halves = zip(*(np.array_split(each, 2) for each in (right, held_y)), strict=True)
        return {
            name: [[int(hits[labels == c].sum()), int((labels == c).sum())] for c in np.unique(y)]
            for name, (hits, labels) in zip(("validation", "test"), halves, strict=True)
        } | {"log_loss": by_class.round(2).tolist()}


class Results:
    """Finished trials, one JSON line each. Several processes may append at once."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, trial: Any) -> dict[str, Any] | None:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        key = f'"{trial.key}"'
        # A line that a kill cut short does not end in a brace.
        found = next((line for line in lines if key in line and line[-1] == "}"), None)
        if found is None:
            return None
        return {k: v for k, v in json.loads(found).items() if k not in ("key", *trial.about)}

    def add(self, trial: Any, figures: dict[str, Any]) -> None:
        line = json.dumps({"key": trial.key, **trial.about, **figures}) + "\n"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            start = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(start + line.encode())
            file.flush()
            os.fsync(file.fileno())


def _one_after_another(groups: dict[int, tf_idp.Group], steps: int, shared: dict) -> tf_idp.Plan:
    """Plain DP-SGD on each group alone, the strictest last, with steps in proportion to size."""
    total, phases = sum(group.size for group in groups.values()), []
    for name, group in reversed(groups.items()):
        own = round(steps * group.size / total)
        alone = tf_idp.calibrate({name: group}, steps=own, method="uniform", **shared)
        (phase,) = alone.phases
        rates = dict.fromkeys(groups, 0.0) | dict(phase.sample_rates)
        clips = dict.fromkeys(groups, phase.clip_norms[name])
        phases.append(dataclasses.replace(phase, sample_rates=rates, clip_norms=clips))
    return tf_idp.Plan(groups, DELTA, phases)
