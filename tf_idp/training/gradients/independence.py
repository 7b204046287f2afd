"""Proves that a batched forward pass treats each record alone.

Claim: each tensor in the result consists of equal blocks along its first axis, one for each record
in order, and each block depends on no other record.

Argument: by induction over the graph. It holds for the inputs. Each rule below names an operation
and the conditions under which it keeps the property. Any other operation that touches a record ends
the proof, and the model is then mapped over its records instead.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_idp.training.gradients.operations import einsum_labels
from tf_idp.training.gradients.routes import Unproven

# Takes an operation and the positions of its inputs that hold records.
Rule = Callable[[tf.Operation, list[int]], bool]

_ELEMENTWISE = """
    Abs Add AddN AddV2 Cast ClipByValue Cos Elu Equal Erf Erfc Exp Expm1 Floor Greater GreaterEqual
    Identity LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul
    MulNoNan Neg NotEqual Pow RealDiv DivNoNan Reciprocal Relu Relu6 Rsqrt SelectV2 Selu Sigmoid
    Sign Sin Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tanh
    EnsureShape IsNan OnesLike ZerosLike
"""
_WITHIN_ROWS = """
    AvgPool AvgPool3D BiasAdd BroadcastTo Conv2D Conv3D DepthwiseConv2dNative LogSoftmax MaxPool
    MaxPool3D MirrorPad Pad PadV2 ResizeBilinear ResizeNearestNeighbor Softmax Tile
"""


def record_tensors(
    inputs: Iterable[tf.Tensor], operations: Sequence[tf.Operation], records: int
) -> set[str]:
    """The names of the tensors that hold records. `operations` are in the order they were made."""
    held = {each.name for each in inputs}
    for op in operations:
        places = [index for index, each in enumerate(op.inputs) if each.name in held]
        if not places:
            continue
        if not all(each.shape.is_fully_defined() for each in (*op.inputs, op.outputs[0])):
            raise Unproven(f"the shapes of {op.type} are not fixed")
        if op.type in ("Shape", "Size", "Rank"):
            continue
        is_blocked = op.outputs[0].shape.rank and op.outputs[0].shape[0] % records == 0
        if not (is_blocked and op.type in _RULES and _RULES[op.type](op, places)):
            raise Unproven(f"{op.type} is not known to keep records apart")
        held.update(each.name for each in op.outputs)
    return held


def _aligned(op: tf.Operation, places: list[int]) -> bool:
    """Each input with records has the output's rank and first axis, so none is broadcast there."""
    result = op.outputs[0].shape
    shapes = [op.inputs[place].shape for place in places]
    return all(shape.rank == result.rank and shape[0] == result[0] for shape in shapes)


def _within_rows(place: int) -> Rule:
    return lambda op, places: places == [place] and _aligned(op, places) and _rank(op, place) > 1


def _rank(op: tf.Operation, place: int) -> int:
    return op.inputs[place].shape.rank


def _spares_first_axis(op: tf.Operation, axes: tf.Tensor, rank: int) -> bool:
    known = tf.get_static_value(axes)
    return known is not None and bool(np.all(np.asarray(known) % rank))


def _reduction(op: tf.Operation, places: list[int]) -> bool:
    return places == [0] and _spares_first_axis(op, op.inputs[1], _rank(op, 0))


def _concatenation(op: tf.Operation, places: list[int]) -> bool:
    return _aligned(op, places) and _spares_first_axis(op, op.inputs[-1], _rank(op, 0))


def _transposition(op: tf.Operation, places: list[int]) -> bool:
    order = tf.get_static_value(op.inputs[1])
    return places == [0] and order is not None and order[0] % len(order) == 0


def _slice(op: tf.Operation, places: list[int]) -> bool:
    def first(mask: str) -> bool:
        return bool(op.get_attr(f"{mask}_mask") & 1)

    strides = tf.get_static_value(op.inputs[3])
    if places != [0] or strides is None or first("new_axis") or first("shrink_axis"):
        return False
    if first("ellipsis"):
        return _rank(op, 0) > len(strides) - 1 - op.get_attr("new_axis_mask").bit_count()
    return first("begin") and first("end") and strides[0] == 1


def _batch_matmul(op: tf.Operation, places: list[int]) -> bool:
    return _aligned(op, places) and _rank(op, places[0]) > 2


def _einsum(op: tf.Operation, places: list[int]) -> bool:
    *operands, result = einsum_labels(op)
    return result.count(result[0]) == 1 and all(
        [axis for axis, label in enumerate(labels) if label == result[0]]
        == ([0] if place in places else [])
        and (place not in places or op.inputs[place].shape[0] == op.outputs[0].shape[0])
        for place, labels in enumerate(operands)
    )


def _gather(op: tf.Operation, places: list[int]) -> bool:
    if op.get_attr("batch_dims"):
        return False
    if places == [1]:
        return bool(tf.get_static_value(op.inputs[2]) == 0)
    return places == [0] and _spares_first_axis(op, op.inputs[2], _rank(op, 0))


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _aligned),
    **dict.fromkeys(_WITHIN_ROWS.split(), _within_rows(0)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _within_rows(2)),
    **dict.fromkeys(("All", "Any", "Max", "Mean", "Min", "Prod", "Sum"), _reduction),
    # The order of the numbers stays, and the caller checks that the first axis splits evenly.
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), lambda op, places: places == [0]),
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3"), _batch_matmul),
    "ConcatV2": _concatenation,
    "Einsum": _einsum,
    "GatherV2": _gather,
    "MatMul": lambda op, places: places == [0] and not op.get_attr("transpose_a"),
    "StridedSlice": _slice,
    "Transpose": _transposition,
}
