"""The ways from one record's backward pass to a weight's per-record gradients."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_idp.mechanism import products
from tf_idp.mechanism.clipping import RecordGradients, Restored, widened

_CHECKED = "checked_segments"

Parts = tuple[tf.Tensor, ...]
Restore = Callable[[tf.Tensor], tf.Tensor]


class Unproven(Exception):  # Its text is the reason, for `check_model`.
    """The fast path cannot be shown to give this weight's gradient."""


@dataclasses.dataclass(frozen=True)
class Route:
    """How to get one weight's gradients without differentiating with respect to it.

    Attributes:
        description: For users.
        output: The tensor, or nest of tensors, in one record's graph whose gradient is needed.
        parts: Makes, from that gradient, what is kept of the record.
        assemble: Makes the gradients from all records' parts. It runs outside the record's graph.
        numbers: The size of one record's gradient, if that is written out, else 0.
    """

    description: str
    output: tf.Tensor
    parts: Callable[[tf.Tensor], Parts]
    assemble: Callable[..., RecordGradients]
    numbers: int = 0

    def restored(self, restore: Restore) -> "Route":
        """The route of the weight that `restore` rearranges this one's into."""
        assemble = self.assemble
        return dataclasses.replace(
            self, assemble=lambda *parts: Restored(assemble(*parts), restore)
        )


def as_dense(gradient: Any, shape: tf.TensorShape) -> tf.Tensor:
    """Safe under `tf.vectorized_map`, where an id that is too large would reach the next record."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids = tf.where(gradient.indices < shape[0], gradient.indices, -1)  # Negative ids are dropped.
    return tf.math.unsorted_segment_sum(gradient.values, ids, shape[0], name=_CHECKED)


def has_unchecked_segments(function: Any) -> bool:
    """Among the ops that a concrete function's results need, and those of nested functions."""
    library = function.graph.as_graph_def().library
    nodes = [op.node_def for op in ancestors(function.graph.outputs) if "Segment" in op.type]
    nodes += [node for nested in library.function for node in nested.node_def]
    return any("Segment" in node.op and _CHECKED not in node.name for node in nodes)


def ancestors(
    tensors: Iterable[tf.Tensor], is_followed: Callable[[tf.Tensor], bool] = lambda _: True
) -> set[tf.Operation]:
    """The operations on which some tensors depend."""
    found, pending = set[tf.Operation](), list(filter(is_followed, tensors))
    while pending:
        op = pending.pop().op
        if op not in found:
            found.add(op)
            pending += filter(is_followed, op.inputs)
    return found


def tidied(slope: tf.Tensor, of: Any, loss_scale: float) -> tf.Tensor:
    """A dense gradient, with the static shape of its source and without the loss scale."""
    slope = slope if slope.shape == of.shape else tf.reshape(slope, of.shape)
    return slope if loss_scale == 1 else widened(slope) / loss_scale


def reshaper(shape: Sequence[int]) -> Restore:
    return lambda total: tf.reshape(total, shape)


def outer_route(
    kind: str, output: tf.Tensor, parts: Callable[[tf.Tensor], Parts], positions: int, numbers: int
) -> Route:
    """A route whose parts are [T, D] and [T, P]."""
    gram = products.prefers_gram(positions, numbers)
    return Route(
        described(kind, gram),
        output,
        parts,
        lambda left, right: products.outer(widened(left), widened(right)),
        0 if gram else numbers,
    )


def described(kind: str, gram: bool) -> str:
    return f"{kind}, by {'Gram norms' if gram else 'explicit gradients'}"


def as_matrix(values: tf.Tensor, rows: Sequence[int], columns: Sequence[int]) -> tf.Tensor:
    """`values` with the axes `rows` merged into its first, and `columns` into its second."""
    shape = [math.prod(values.shape[axis] for axis in side) for side in (rows, columns)]
    return tf.reshape(transposed(values, [*rows, *columns]), shape)


def transposed(values: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return values if list(order) == sorted(order) else tf.transpose(values, order)
