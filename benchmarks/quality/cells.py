"""What is compared, and how each entry of the table is tuned and scored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks.quality.tasks import TASKS, Task
from benchmarks.quality.trials import STEEP, Counts, Trial

METHODS = {
    "uniform": "Uniform",
    "sequential": "One after another",
    "sample": "Sample",
    "scale": "Scale",
    "combined": "Combined",
    "balanced": "Balanced",
    "balanced=0": "Balanced, balance=0",
    "balanced=1": "Balanced, balance=1",
    "sample" + STEEP: "Sample, steep tail",
}

_EXTRAS = {
    "half": "sample" + STEEP,
    "pullover": "balanced=1",
    "random": "balanced=0",
    "published": "balanced=0",
}


@dataclasses.dataclass(frozen=True)
class Cell:
    task: Task
    method: str
    ino: bool

    def clip_norm(self, result: Callable[[Trial], Counts]) -> float:
        """Each method is tuned once for a data set: on its first task, with INO and one seed."""
        data, method = self.task.data, self.method.partition("=")[0]
        first = next(task for task in TASKS if task.data is data)

        def score(clip_norm: float) -> float:
            return accuracy(result(Trial(first, method, True, clip_norm, 0))["validation"])

        return max(data.clip_norms, key=score)

    def accuracies(self, result: Callable[[Trial], Counts]) -> np.ndarray:
        """For each seed: overall test accuracy, then each group's if groups follow the classes."""
        clip_norm, seeds = self.clip_norm(result), range(self.task.data.seeds)
        trials = [Trial(self.task, self.method, self.ino, clip_norm, seed) for seed in seeds]
        tests, parts = [result(trial)["test"] for trial in trials], (None, *self.task.classes)
        return np.array([[accuracy(test, classes) for classes in parts] for test in tests])


def accuracy(by_class: list[list[int]], classes: Sequence[int] | None = None) -> float:
    right, total = np.sum([by_class[c] for c in classes or range(len(by_class))], axis=0)
    return float(100 * right / total)


def all_cells() -> Iterator[Cell]:
    """Everything on the first task; uniform, Scale and balanced on the rest."""
    for task in TASKS:
        methods = list(METHODS)[:6] if task is TASKS[0] else ["uniform", "scale", "balanced"]
        yield from (Cell(task, method, ino) for method in methods for ino in (False, True))
        if task.name in _EXTRAS:
            yield Cell(task, _EXTRAS[task.name], True)
