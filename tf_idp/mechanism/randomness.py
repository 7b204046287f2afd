"""Where secret randomness comes from, and how public randomness is kept out of a graph."""

import contextlib
import dataclasses
import enum
import math
import random
import secrets
import ssl
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.privacy.errors import PrivacyError

_SECURE_CHUNK = 2**15


class Purpose(enum.IntEnum):
    """Draws for different purposes never share a generator."""

    SAMPLING = 0
    AUGMENTATION = 1
    DROPOUT = 2
    NOISE = 3
    SHARDING = 4
    CORRECTION_SAMPLING = 5
    CORRECTION_NOISE = 6


@dataclasses.dataclass(frozen=True)
class Stream:
    """Random numbers from `bits`, or without it from OpenSSL's cryptographic generator."""

    bits: np.random.BitGenerator | None = dataclasses.field(repr=False)

    @property
    def is_secure(self) -> bool:
        return self.bits is None

    def words(self, *shape: int) -> NDArray[np.int32]:
        """32 random bits each. Seeds are int32 too, as XLA ignores an int64's upper half."""
        count = math.prod(shape)
        return self._longs(-(-count // 2)).view(np.int32)[:count].reshape(shape)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Multiples of 2⁻⁵³ in [0, 1)."""
        return (self._longs(count) >> np.uint64(11)) * 2.0**-53

    def _longs(self, count: int) -> NDArray[np.uint64]:
        if self.bits is not None:
            return self.bits.random_raw(count)
        longs = np.empty(count, np.uint64)
        for start in range(0, count, _SECURE_CHUNK):
            part = longs[start : start + _SECURE_CHUNK]
            part[:] = np.frombuffer(ssl.RAND_bytes(part.nbytes), np.uint64)
        return longs


@dataclasses.dataclass(frozen=True)
class Entropy:
    """Fresh streams, seeded by the operating system unless `seed` is given for debugging.

    It holds no state, so a fork, a copy or a checkpoint has nothing to replay.
    """

    seed: int | None = dataclasses.field(default=None, repr=False)
    secure: bool = False
    worker: int = 0

    def stream(self, step: int, purpose: Purpose) -> Stream:
        if self.secure:
            return Stream(None)
        fixed = [self.seed or 0, step, int(purpose), self.worker]
        return Stream(np.random.PCG64DXSM(secrets.randbits(256) if self.seed is None else fixed))

    def seeds(self, step: int, purpose: Purpose, count: int) -> NDArray[np.int32]:
        """Seeds for `count` stateless ops."""
        return self.stream(step, purpose).words(count, 2)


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
