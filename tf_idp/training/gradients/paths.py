"""Chooses how a model's per-record gradients are computed."""

import dataclasses
from typing import Any

from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward
from tf_idp.training.gradients.batched import Batched
from tf_idp.training.gradients.mapped import Mapped
from tf_idp.training.gradients.routes import Unproven
from tf_idp.training.gradients.shapes import varying_shape

# Without `physical_batch_size`, a physical batch's written-out gradients hold at most this many.
_MOST_NUMBERS, _MOST_RECORDS = 2**28, 2**14

PerRecord = Batched | Mapped


@dataclasses.dataclass(frozen=True)
class Choice:
    """A model's path, and what users are told of it.

    Attributes:
        weights: For each trainable weight, whether it takes the fast path, and how or why not.
    """

    per_record: PerRecord
    description: str
    weights: list[tuple[bool, str]]
    physical_size: int


def choose(
    forward: Forward, spec: Example, traced: Any, *, loss_scale: float, fast: bool
) -> Choice:
    """`traced` is `forward.traced(spec)`."""
    per_record: PerRecord | None = None
    why = "gradient_method is 'vectorized'"
    if varying := varying_shape(traced):
        why = f"the shape that {varying} returns varies by record"
    elif fast:
        try:
            per_record = Batched(forward, spec, loss_scale)
        except Unproven as reason:
            why = str(reason)
    per_record = per_record or Mapped(
        forward, spec, loss_scale=loss_scale, fast=fast, is_ragged=bool(varying)
    )
    reasons = per_record.reasons if isinstance(per_record, Mapped) else {}
    if isinstance(per_record, Batched):
        description = "one batched pass, proven to keep records apart"
    elif per_record.loop_reason:
        description = f"a loop over records, because {why}, and {per_record.loop_reason}"
    else:
        description = f"tf.vectorized_map, because {why}"

    weights, numbers = [], 0
    for index, variable in enumerate(forward.model.trainable_weights):
        route = per_record.routes.get(index)
        weights.append((True, route.description) if route else (False, reasons[index]))
        numbers += route.numbers if route else variable.shape.num_elements()
    size = min(max(1, _MOST_NUMBERS // max(1, numbers)), _MOST_RECORDS)
    return Choice(per_record, description, weights, size)
