"""Finds tensors whose shape depends on a record's values. `tf.vectorized_map` cannot stack them.

It traces such a model without complaint, and fails only when two records of a batch differ.
"""

from typing import Any

import tensorflow as tf

# For each operation, the inputs whose values set the shape of its result.
_SIZED_BY = {
    **dict.fromkeys(("Where", "Fill", "Unique", "UniqueV2"), (0,)),
    **dict.fromkeys(("UniqueWithCounts", "UniqueWithCountsV2"), (0,)),
    **dict.fromkeys(("BroadcastTo", "MirrorPad", "Pad", "PadV2", "Reshape", "Tile"), (1,)),
    **dict.fromkeys(("Bincount", "DenseBincount", "DynamicPartition", "OneHot"), (1,)),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "SplitV", "TopKV2"), (1,)),
    **dict.fromkeys(("NonMaxSuppressionV3", "NonMaxSuppressionV5"), (0, 1)),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "StridedSlice": (1, 2, 3),
}


def varying_shape(traced: Any) -> str | None:
    """The type of the first such operation in the concrete function of one record."""
    varying = {each.name for each in traced.inputs if each.dtype != tf.resource}
    for op in traced.graph.get_operations():
        places = {index for index, each in enumerate(op.inputs) if each.name in varying}
        if not places or op.type in ("Shape", "ShapeN", "Size", "Rank"):
            continue
        sets_shape = places.intersection(_SIZED_BY.get(op.type, ()))
        is_known = all(each.shape.is_fully_defined() for each in op.outputs)
        if sets_shape and not is_known and not _is_window(op, varying):
            return op.type
        varying.update(each.name for each in op.outputs)
    return None


def _is_window(op: tf.Operation, varying: set[str]) -> bool:
    """Whether it is a slice `start : start + length` with fixed lengths, as in a random crop."""
    if op.type != "StridedSlice" or op.inputs[3].name in varying:
        return False
    starts, ends = (each.op for each in op.inputs[1:3])

    def has_fixed_length(start: tf.Tensor, end: tf.Tensor) -> bool:
        terms = list(end.op.inputs) if end.op.type == "AddV2" else [end]
        return [t.name for t in terms if t.name in varying] == list({start.name} & varying)

    is_listed = starts.type == ends.type == "Pack"
    return is_listed and all(map(has_fixed_length, starts.inputs, ends.inputs))
