"""What is compared, and how each entry of the table is tuned and scored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.quality.tasks import TASKS, Task
from benchmarks.quality.trials import CORRECTED, STEEP, Counts, Trial

METHODS = {
    "uniform": "Uniform",
    "sequential": "One after another",
    "sample": "Sample",
    "scale": "Scale",
    "combined": "Combined",
    "balanced": "Balanced, correction=0",
    "corrected": "Uniform, corrected",
    "default": "The default",
    "default=0": "The default, balance=0",
    "sample" + STEEP: "Sample, steep tail",
}

_EXTRAS = {
    "half": [("default", True), ("sample" + STEEP, True)],
    "random": [("default=0", False)],
}


@dataclasses.dataclass(frozen=True)
class Cell:
    task: Task
    method: str
    ino: bool

    def clip_norm(self, result: Callable[[Trial], Counts]) -> float:
        """Each method is tuned once for a data set: on its first task, with one seed."""
        data, method = self.task.data, self.method.partition("=")[0]
        first = next(task for task in TASKS if task.data is data)

        def score(clip_norm: float) -> float:
            trial = Trial(first, method, method not in CORRECTED, clip_norm, 0)
            return accuracy(result(trial)["validation"])

        return max(data.clip_norms, key=score)

    def accuracies(self, result: Callable[[Trial], Counts]) -> np.ndarray:
        """For each seed: overall test accuracy, then each group's if groups follow the classes."""
        parts = None, *self.task.classes
        return np.array([[accuracy(run["test"], c) for c in parts] for run in self._runs(result)])

    def log_losses(self, result: Callable[[Trial], Counts]) -> np.ndarray | None:
        """The like for the log loss, of the corrected methods and of plain DP-SGD."""
        is_plain = (self.method, self.ino) == ("uniform", False)
        if not (is_plain or self.method.partition("=")[0] in CORRECTED):
            return None
        sums = [np.c_[run["log_loss"], np.array(run["test"])[:, 1]] for run in self._runs(result)]
        return np.array([[_mean(each, c) for c in (None, *self.task.classes)] for each in sums])

    def _runs(self, result: Callable[[Trial], Counts]) -> list[Counts]:
        clip_norm, seeds = self.clip_norm(result), range(self.task.data.seeds)
        return [result(Trial(self.task, self.method, self.ino, clip_norm, seed)) for seed in seeds]


def accuracy(by_class: list[list[int]], classes: Sequence[int] | None = None) -> float:
    return 100 * _mean(by_class, classes)


def _mean(by_class: Any, classes: Sequence[int] | None) -> float:
    summed, count = np.sum([by_class[c] for c in classes or range(len(by_class))], axis=0)
    return float(summed / count)


def all_cells() -> Iterator[Cell]:
    """Every method on the first task, and the default against uniform on the others."""
    for task in TASKS:
        methods = list(METHODS)[:6] if task is TASKS[0] else ["uniform", "scale", "balanced"]
        pairs = [(method, ino) for method in methods for ino in (False, True)]
        pairs = pairs[:1] if task.is_check else pairs
        if task.name != "published":  # It is there to compare with the paper's methods.
            pairs += [("corrected", False), ("default", False), *_EXTRAS.get(task.name, [])]
        yield from (Cell(task, *pair) for pair in pairs)
