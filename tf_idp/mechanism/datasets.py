"""Refuses `tf.data` pipelines in which an element is not one record, occurring once."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_idp.privacy.errors import PrivacyError


class UnfitDataError(PrivacyError, ValueError):
    """The data would put a record into several terms, or several records into one."""


BATCHED = (
    "The data is batched, so each batch would count as one record. Remove .batch(...), or "
    "batch_size= from the loader: PoissonBatches draws the batches itself."
)
_REPEATED = (
    "The data set repeats its records, which multiplies what each one reveals. Remove "
    ".repeat(...) or the resampling, and set the length of training with calibrate(epochs=)."
)
_BATCHING = ("BatchDataset", "PaddedBatchDataset", "ParallelBatchDataset", "MapAndBatchDataset")
_MAY_UNBATCH = ("Unbatch", "FlatMap", "Interleave", "ParallelInterleave")


def refuse_unfit_pipeline(dataset: tf.data.Dataset) -> None:
    if not all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(dataset.element_spec)):
        raise TypeError(
            "The data set holds ragged, sparse or nested-dataset values. Map them to dense "
            "tensors first, as with .to_tensor() or tf.sparse.to_dense."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UnfitDataError(f"The data set is endless. {_REPEATED}")
    graph = _nodes_by_name(dataset)
    for node in graph.values():
        if node.op == "_Retval":
            _walk(graph, graph[node.input[0].split(":")[0]], unbatched=False)


def refuse_batched_shapes(specs: Sequence[tf.TensorSpec], size: int, declared_size: int) -> None:
    """Catches batches made where the pipeline does not show it, as in a generator."""
    leading = {spec.shape[0] if spec.shape.rank else 1 for spec in specs}
    if len(specs) > 1 and len(leading) == 1 and leading != {1} and 0 < 2 * size <= declared_size:
        rows = leading.pop()
        if rows is None or abs(size * rows - declared_size) <= rows:
            raise UnfitDataError(BATCHED)


def _nodes_by_name(dataset: tf.data.Dataset) -> dict[str, Any]:
    """The pipeline's graph; empty if it cannot be serialized, as when it holds over 2 GB."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )
    except tf.errors.OpError:
        return {}
    return {node.name: node for node in tf.compat.v1.GraphDef.FromString(serialized.numpy()).node}


def _walk(graph: dict[str, Any], last: Any, *, unbatched: bool) -> None:
    pending = [(last, unbatched)]
    while pending:
        node, unbatched = pending.pop()
        inputs = [graph[name.lstrip("^").split(":")[0]] for name in node.input]
        if node.op.startswith(_BATCHING) and not unbatched:
            raise UnfitDataError(BATCHED)
        if node.op.endswith("RepeatDataset") and _repeats(inputs):
            raise UnfitDataError(_REPEATED)
        unbatched = unbatched or node.op.startswith(_MAY_UNBATCH)
        pending += [(each, unbatched) for each in inputs if "Dataset" in each.op]


def _repeats(inputs: Sequence[Any]) -> bool:
    # A single element is repeated to zip a constant, such as a group's name, onto the records.
    is_constant = inputs[0].op == "TensorDataset"
    return not is_constant and int(tf.make_ndarray(inputs[-1].attr["value"].tensor)) not in (0, 1)
