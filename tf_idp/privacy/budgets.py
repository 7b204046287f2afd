"""Groups and their names."""

import dataclasses
import math
import numbers
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from tf_idp.privacy import arguments, limits

Name = str | int | bytes
V = TypeVar("V")


@dataclasses.dataclass(frozen=True)
class NoisyCount:
    """The release of a group's size with noise, which was (`epsilon`, 0)-DP for its members.

    It adds `epsilon` to whatever else they spend, and to a Rényi divergence of any order. Equal
    objects are the same release, which is paid for once.
    """

    epsilon: float
    id: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", arguments.positive("A count's epsilon", self.epsilon))
        if not isinstance(self.id, str):
            raise TypeError(f"A count's id is {self.id!r}. Pass a string.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """People who share a privacy budget.

    Attributes:
        epsilon: The budget. `math.inf` asks for no protection.
        size: The declared number of records. It is treated as public, so it must be known
            beforehand, or come from `group_budgets`, which counts with noise.
        delta: The group's own delta. `None` takes the plan's.
        count: Set by `group_budgets`: what `size` cost. Plans and ledgers take it out of `epsilon`.
    """

    epsilon: float
    size: int
    delta: float | None = None
    count: NoisyCount | None = None

    def __post_init__(self) -> None:
        wanted = "a number above 0, or math.inf for no protection"
        epsilon = arguments.number("epsilon", self.epsilon, wanted, lambda v: v > 0)
        object.__setattr__(self, "epsilon", epsilon)
        object.__setattr__(self, "size", arguments.count("size", self.size))
        if self.delta is not None:
            object.__setattr__(self, "delta", arguments.delta("delta", self.delta))
        if not isinstance(self.count, NoisyCount | None):
            raise TypeError(f"count is {self.count!r}. Pass the number of records as size=.")


class ByGroup(Mapping[Name, V]):
    """An immutable, hashable mapping from group name to value."""

    def __init__(self, values: Mapping[Any, V], what: str = "groups") -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{what} is a {type(values).__name__}. Pass a dict whose keys are group names."
            )
        self._values = {as_name(name): value for name, value in values.items()}
        if len({label_key(name) for name in self._values}) < len(values):
            raise ValueError(
                f"Two names in {what} read the same: {listed(values)}. Give each its own name."
            )

    def __getitem__(self, name: Name) -> V:
        return self._values[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


def checked_groups(groups: Mapping[Any, Group]) -> ByGroup[Group]:
    """Freezes a user's mapping of groups."""
    if isinstance(groups, Mapping):
        remedy = "Let tf_idp.group_budgets round the budgets to fewer."
        limits.require("The number of groups", len(groups), limits.GROUPS, remedy)
    result = ByGroup(groups)
    if not result:
        raise ValueError("groups is empty. Pass at least one, as {'all': Group(epsilon=, size=)}.")
    for name, group in result.items():
        if not isinstance(group, Group):
            raise TypeError(f"Group {name!r} is {group!r}. Pass tf_idp.Group(epsilon=, size=).")
    return result


def as_name(name: object) -> Name:
    """Returns a group name as a plain Python value."""
    if isinstance(name, np.generic):
        name = name.item()
    if isinstance(name, bool | bytes):
        return name
    if isinstance(name, str):
        return str.__str__(name)  # The value, also of a string enum.
    if isinstance(name, numbers.Integral):
        return int(name)
    raise TypeError(f"The group name {name!r} is a {type(name).__name__}. Use a str, int or bytes.")


def label_key(label: object) -> str | None:
    """The text by which a record's label meets a group name; `None` if it can meet none.

    TensorFlow turns text into bytes, and pandas turns integers into floats, so `"é"` meets its
    UTF-8 bytes in either Unicode form, and 1 meets 1.0 and `"1"`.
    """
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, bytes):
        label = label.decode("utf-8", "surrogateescape")
    if isinstance(label, str):
        return unicodedata.normalize("NFC", str.__str__(label))
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    return None


def display(name: Name) -> str:
    """A name as one printable line."""
    text = name.decode("utf-8", "backslashreplace") if isinstance(name, bytes) else str(name)
    return text if text.isprintable() else repr(text)[1:-1]


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names for an error message."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def strictest_first(groups: Mapping[Name, Group]) -> list[Name]:
    return sorted(groups, key=lambda name: groups[name].epsilon)


def count_epsilon(group: Group) -> float:
    return group.count.epsilon if group.count else 0.0


def looks_empty(group: Group) -> bool:
    """Whether a noisy count found nobody. Someone may be there all the same."""
    return group.count is not None and group.size == 1


def is_protected(group: Group) -> bool:
    return group.epsilon < math.inf
