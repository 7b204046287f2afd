"""Where secret randomness comes from, and how public randomness is kept out of a graph."""

import contextlib
import dataclasses
import enum
import random
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.privacy.errors import PrivacyError


class Purpose(enum.IntEnum):
    """Draws for different purposes never share a generator."""

    SAMPLING = 0
    AUGMENTATION = 1
    DROPOUT = 2
    NOISE = 3


@dataclasses.dataclass(frozen=True)
class Entropy:
    """Fresh generators, seeded by the operating system unless `seed` is given for debugging.

    It holds no state, so a fork, a copy or a checkpoint has nothing to replay.
    """

    seed: int | None = dataclasses.field(default=None, repr=False)

    def generator(self, step: int, purpose: Purpose) -> np.random.Generator:
        key = secrets.randbits(256) if self.seed is None else [self.seed, step, int(purpose)]
        return np.random.default_rng(key)

    def seeds(self, step: int, purpose: Purpose, count: int) -> NDArray[np.int32]:
        """Seeds for `count` stateless ops; int32, as XLA ignores an int64's upper half."""
        return self.generator(step, purpose).integers(-(2**31), 2**31, (count, 2), np.int32)


@contextlib.contextmanager
def without_global_seed() -> Iterator[None]:
    """Makes the `tf.random` ops of the graph being traced seed themselves from the system."""
    tf.compat.v1.get_default_graph().seed = None
    try:
        yield
    except RuntimeError as error:
        if "determinism" not in str(error):
            raise
        raise PrivacyError(
            "With enable_op_determinism(), tf.random would need a public seed. Turn it off, or "
            "use Keras's random layers or keras.random, which are seeded in secret."
        ) from None


def nodes(function: Any) -> Iterator[Any]:
    """Every node of a concrete function, those of nested functions and loops included."""
    return graph_nodes(function.graph.as_graph_def())


def graph_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for nested in graph.library.function:
        yield from nested.node_def


def public_randomness(graph: Iterable[Any]) -> list[str]:
    """The kinds of op among some nodes that draw from a stream which others can replay.

    Such a stream hands out its numbers by position, so one added record changes the draws of the
    records after it, and with them their gradients.
    """
    return sorted(
        {
            node.op
            for node in graph
            if node.op.startswith(("RngReadAndSkip", "StatefulUniform", "StatefulStandard"))
            or ("seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i))
        }
    )


def has_random_ops(function: Any) -> bool:
    """Whether a concrete function has ops that give new numbers each time they run."""
    return any(
        "seed2" in node.attr or node.op.startswith(("Random", "Rng", "Truncated", "Multinomial"))
        for node in nodes(function)
    )


def calls_python(function: Any) -> bool:
    return any("PyFunc" in node.op for node in nodes(function))


def draws_in_python(action: Callable[[], object]) -> bool:
    """Runs `action`, and tells whether it drew from Python's or NumPy's global generator."""

    def states() -> object:
        numpy_state: Any = np.random.get_state()
        return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]

    before = states()
    action()
    return states() != before
