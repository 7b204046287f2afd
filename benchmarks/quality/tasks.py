"""The tasks, and the settings that all methods share on each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tf_idp
from examples import fashion_data, nhanes_data


@dataclasses.dataclass(frozen=True)
class Data:
    """A data set and how to train on it. `load` gives training and held-out (x, y)."""

    name: str
    load: Callable[[], Any]
    make_model: Callable[[], keras.Model]
    transform: Callable[..., Any] | None
    batch_size: int
    steps: int
    learning_rate: float
    clip_norms: tuple[float, ...]
    seeds: int


@dataclasses.dataclass(frozen=True)
class Task:
    """Groups from the strictest up, and each one's classes. Without classes, groups are random.

    A task that `is_check` compares only the default with uniform DP-SGD.
    """

    name: str
    title: str
    data: Data
    epsilons: tuple[float, ...]
    sizes: tuple[int, ...]
    classes: tuple[tuple[int, ...], ...] = ()
    is_check: bool = False

    @property
    def groups(self) -> dict[int, tf_idp.Group]:
        pairs = enumerate(zip(self.epsilons, self.sizes, strict=True))
        return {index: tf_idp.Group(epsilon=epsilon, size=size) for index, (epsilon, size) in pairs}

    def membership(self, labels: np.ndarray) -> np.ndarray:
        if self.classes:
            return np.argmax([np.isin(labels, each) for each in self.classes], axis=0)
        return np.random.default_rng(0).permutation(np.repeat(list(self.groups), self.sizes))


@functools.cache
def _fashion() -> Any:
    return fashion_data.read_debian_copy("train"), fashion_data.read_debian_copy("test")


@functools.cache
def _nhanes() -> Any:
    return [(x.to_numpy(), y.to_numpy()) for x, y in nhanes_data.load()]


def _logistic() -> keras.Model:
    return keras.Sequential([keras.Input((len(nhanes_data.FEATURES),)), keras.layers.Dense(2)])


FASHION = Data(
    "fashion",
    _fashion,
    fashion_data.small_cnn,
    fashion_data.to_float,
    1024,
    600,
    2.0,
    (0.1, 0.2),
    3,
)
NHANES = Data("nhanes", _nhanes, _logistic, None, 256, 300, 0.1, (0.5, 1.0), 20)

TASKS = (
    Task(
        "half", "Fashion-MNIST, classes 0–4 strict", FASHION, (0.5, 4), (30_000, 30_000),
        ((0, 1, 2, 3, 4), (5, 6, 7, 8, 9)),
    ),
    Task(
        "pullover", "Fashion-MNIST, class 2 strict", FASHION, (0.5, 4), (6000, 54_000),
        ((2,), (0, 1, 3, 4, 5, 6, 7, 8, 9)),
    ),
    Task(
        "upper", "Fashion-MNIST, classes 5–9 strict", FASHION, (0.5, 4), (30_000, 30_000),
        ((5, 6, 7, 8, 9), (0, 1, 2, 3, 4)), is_check=True,
    ),
    # These two were drawn at random, after the defaults had been fixed.
    Task(
        "five", "Fashion-MNIST, classes 0, 1, 6, 8 and 9 strict", FASHION, (0.5, 4),
        (30_000, 30_000), ((0, 1, 6, 8, 9), (2, 3, 4, 5, 7)), is_check=True,
    ),
    Task(
        "three", "Fashion-MNIST, classes 0, 3 and 4 strict", FASHION, (0.5, 4), (18_000, 42_000),
        ((0, 3, 4), (1, 2, 5, 6, 7, 8, 9)), is_check=True,
    ),
    Task("random", "Fashion-MNIST, 40% strict at random", FASHION, (0.5, 4), (24_000, 36_000)),
    Task(
        "published", "Fashion-MNIST, ε = 1, 2, 3 at random", FASHION, (1, 2, 3),
        (20_400, 25_800, 13_800),
    ),
    Task(
        "nhanes", "NHANES, the diagnosed strict", NHANES, (0.5, 4),
        (nhanes_data.DIAGNOSED, nhanes_data.OTHERS), ((1,), (0,)),
    ),
)  # fmt: skip
