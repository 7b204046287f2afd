"""Refuses `tf.data` pipelines in which an element is not one record, occurring once."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning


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


def refuse_unfit_pipeline(dataset: tf.data.Dataset, *, is_private: bool) -> None:
    if not all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(dataset.element_spec)):
        raise TypeError(
            "The data set holds None, ragged, sparse or nested-dataset values. Map them to dense "
            "tensors first, as with .to_tensor() or tf.sparse.to_dense."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UnfitDataError(f"The data set is endless. {_REPEATED}")
    whole = _graph_of(dataset)
    if is_private and not whole.node:
        warnings.warn(
            "The data set's pipeline could not be inspected, as when it holds over 2 GB of arrays. "
            "Make sure that it repeats no record and draws no seeded random numbers, or pass the "
            "arrays themselves.",
            PrivacyWarning,
            stacklevel=4,
        )
    if is_private and (ops := randomness.public_randomness(randomness.graph_nodes(whole))):
        raise UnfitDataError(
            f"The data set draws seeded random numbers ({', '.join(ops)}), so adding one record "
            "would change the others. Move the augmentation from .map(...) to transform=, where "
            "it is secret, and new each time a record is drawn."
        )
    for function in whole.library.function:
        inner = {node.op for node in function.node_def}
        if "RepeatDataset" in inner and "ZipDataset" not in inner:
            raise UnfitDataError(_REPEATED)
    graph = {node.name: node for node in whole.node}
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


def _graph_of(dataset: tf.data.Dataset) -> Any:
    """The pipeline's graph; empty if it cannot be serialized, as when it holds over 2 GB."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
        )
    except tf.errors.OpError:
        return tf.compat.v1.GraphDef()
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def _walk(graph: dict[str, Any], last: Any, *, unbatched: bool) -> None:
    pending = [(last, unbatched)]
    while pending:
        node, unbatched = pending.pop()
        inputs = _inputs(graph, node)
        if node.op.startswith(_BATCHING) and not unbatched:
            raise UnfitDataError(BATCHED)
        if node.op.endswith("RepeatDataset") and _repeats(inputs):
            raise UnfitDataError(_REPEATED)
        if node.op == "DirectedInterleaveDataset":
            if node.attr["stop_on_empty_dataset"].b:
                raise UnfitDataError(
                    "The data set ends when one of its parts does, so one record decides whether "
                    "others are used. Join the parts with .concatenate(...): order does not matter."
                )
            inputs = inputs[1:]  # The first only chooses among the others.
        if node.op in ("ConcatenateDataset", "DirectedInterleaveDataset"):
            _refuse_copies([_whole_sources(graph, each) for each in inputs])
        unbatched = unbatched or node.op.startswith(_MAY_UNBATCH)
        pending += [(each, unbatched) for each in inputs if "Dataset" in each.op]


def _refuse_copies(parts: Sequence[set[int]]) -> None:
    if any(first & second for first, second in itertools.combinations(parts, 2)):
        raise UnfitDataError(
            "The data set is joined with a copy of itself, so each record occurs twice. Pass it "
            "once, and augment in transform=."
        )


def _inputs(graph: dict[str, Any], node: Any) -> list[Any]:
    return [graph[name.lstrip("^").split(":")[0]] for name in node.input]


def _whole_sources(graph: dict[str, Any], node: Any) -> set[int]:
    """Fingerprints of the arrays whose every record reaches `node`."""
    inputs = _inputs(graph, node)
    if node.op == "TensorSliceDataset":
        return {hash(tuple(each.attr["value"].SerializeToString() for each in inputs))}
    if node.op.startswith(("Take", "Skip", "Filter", "ParallelFilter", "Shard", "Zip")):
        return set()
    return set().union(*(_whole_sources(graph, each) for each in inputs if "Dataset" in each.op))


def _repeats(inputs: Sequence[Any]) -> bool:
    # A single element is repeated to zip a constant, such as a group's name, onto the records.
    is_constant = inputs[0].op == "TensorDataset"
    return not is_constant and int(tf.make_ndarray(inputs[-1].attr["value"].tensor)) not in (0, 1)
