"""INO weights.

Claim: if each record's gradient has at most its clip norm, adding a record with clip norm C moves
the weighted sum by at most C.

Preconditions: the importance f never falls and lies in [0, 1]; the tail length does not depend on
the batch; each loss depends on its record alone; one ranking covers the whole batch.

Argument: records lie end to end by rising loss, each as long as its clip norm. Records with equal
losses share one stretch, and a record's weight is the mean of f over its stretch. A new record
leaves the stretches below it alone, extends or inserts its own, and moves those above it up by C.
As f never falls, no weight falls. The sum therefore moves by at most the rise in
Σ weight × clip norm, the new term included. That total is the integral of f over the whole line,
and a line that is C longer adds at most C to it.

Sharing a stretch means that no order among ties exists for a new record to disturb. Positions are
float64, because weights are differences of large integrals.
"""

import tensorflow as tf

from tf_idp.mechanism.importance import Importance


def ino_weights(
    losses: tf.Tensor, lengths: tf.Tensor, tail_length: tf.Tensor, importance: Importance
) -> tf.Tensor:
    """Each record's weight, in float64. Absent records, of length 0, may have any loss."""
    losses = tf.where(lengths > 0, losses, tf.zeros_like(losses))
    ranking = tf.argsort(losses, stable=True)
    ranked = tf.gather(losses, ranking)
    positions = tf.pad(tf.cumsum(tf.gather(lengths, ranking)), [[1, 0]])

    tail_length = tf.maximum(tail_length, tf.constant(1e-300, tf.float64))
    in_tail = tf.minimum(positions, tail_length)
    integrals = tail_length * importance._integral(in_tail / tail_length) + (positions - in_tail)

    start = tf.searchsorted(ranked, losses, side="left")
    end = tf.searchsorted(ranked, losses, side="right")
    weights = tf.math.divide_no_nan(
        tf.gather(integrals, end) - tf.gather(integrals, start),
        tf.gather(positions, end) - tf.gather(positions, start),
    )
    return tf.where(lengths > 0, tf.clip_by_value(weights, 0, 1), tf.zeros_like(weights))
