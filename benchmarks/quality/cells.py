"""What is compared, and how each entry of the table is tuned and scored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks.quality.tasks import TASKS, Task
from benchmarks.quality.trials import Counts, Trial

METHODS = {
    "uniform": "Uniform",
    "sequential": "One after another",
    "sample": "Sample",
    "scale": "Scale",
    "combined": "Combined",
    "balanced": "Balanced",
    "balanced=0": "Balanced, balance=0",
}


@dataclasses.dataclass(frozen=True)
class Cell:
    task: Task
    method: str
    ino: bool

    def measure(self, result: Callable[[Trial], Counts]) -> tuple[float, np.ndarray]:
        """The clip norm that does best on the validation half, and each seed's test accuracies.

        Every cell tries the same clip norms, with the first seed.
        """

        def counts(clip_norm: float, seed: int) -> Counts:
            return result(Trial(self.task, self.method, self.ino, clip_norm, seed))

        data = self.task.data
        best = max(data.clip_norms, key=lambda clip: accuracy(counts(clip, 0)["validation"]))
        tests = [counts(best, seed)["test"] for seed in range(data.seeds)]
        parts = None, *self.task.classes
        return best, np.array([[accuracy(test, classes) for classes in parts] for test in tests])


def accuracy(by_class: list[list[int]], classes: Sequence[int] | None = None) -> float:
    right, total = np.sum([by_class[c] for c in classes or range(len(by_class))], axis=0)
    return float(100 * right / total)


def all_cells() -> Iterator[Cell]:
    """Everything on the first task; uniform, Scale and balanced on the rest."""
    for task in TASKS:
        methods = list(METHODS)[:-1] if task is TASKS[0] else ["uniform", "scale", "balanced"]
        yield from (Cell(task, method, ino) for method in methods for ino in (False, True))
        if not task.classes:
            yield Cell(task, "balanced=0", True)
