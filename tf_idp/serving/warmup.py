"""Warm-up requests, which TF Serving runs before a version takes traffic.

Claim: they hold nothing of the training data, unless the user passes it.

Argument: made-up records are built from the inputs' shapes and types alone, and nothing here can
reach the data. A request that fails keeps the server from loading the version, so each is tried
on the written model first.
"""

import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_idp.privacy.budgets import listed
from tf_idp.privacy.errors import PrivacyError
from tf_idp.serving import archive, inputs
from tf_idp.serving.manifest import EXTRA
from tf_idp.serving.messages import message
from tf_idp.training.batches import PoissonBatches

Batch = dict[str, tf.Tensor]

_FILE = f"{EXTRA}/tf_serving_warmup_requests"
_MOST_RECORDS = 1000
_FREE_LENGTHS = 32, 256  # Tried in turn for an axis of any length.


def checked_records(records: Any, specs: Any) -> Batch:
    """A user's batch, shaped like the model's input or keyed by the signature's names."""
    if isinstance(records, PoissonBatches):
        raise PrivacyError(
            "warmup cannot be the training data: its records are stored in the export as they are. "
            "Pass public or made-up records, or leave it at True."
        )
    flat = tf.nest.flatten(specs)
    wanted = ", ".join(f"{spec.name} {spec.shape} {spec.dtype.name}" for spec in flat)
    try:
        pairs = zip(flat, _columns(records, specs), strict=True)
        batch = {spec.name: _as_tensor(column, spec) for spec, column in pairs}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"warmup does not fit the inputs ({wanted}). Pass True, False, or one batch of public "
            "records without labels, as the served model takes it."
        ) from error
    counts = {value.shape[0] for value in batch.values() if value.shape.rank} or {1}
    if len(counts) > 1 or not 1 <= min(counts) <= _MOST_RECORDS:
        raise ValueError(
            f"warmup has {listed(sorted(counts))} records. Pass 1 to {_MOST_RECORDS}, the same for "
            "each input. They are stored in the export as they are, so they must be public."
        )
    return batch


def write_warmup(folder: Path, specs: Any, given: Batch | None) -> None:
    """Adds a request for each signature of the SavedModel in `folder`."""
    # A new thread is outside any distribution strategy's scope, as a server is.
    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(_write_if_they_run, folder, specs, given).result()
    if failure is None:
        return
    if given:
        raise ValueError(f"The model fails on warmup. Pass records that it accepts. {failure}")
    warnings.warn(
        "The model fails on made-up records, so the export has no warm-up requests. Pass some "
        f"public records as warmup=, or warmup=False. {failure}",
        stacklevel=5,
    )


def _write_if_they_run(folder: Path, specs: Any, given: Batch | None) -> str | None:
    """Returns the model's error if they do not."""
    loaded = tf.saved_model.load(str(folder))
    for batch in [given] if given else (_made_up(specs, length) for length in _FREE_LENGTHS):
        requests = {archive.DEFAULT: batch}
        if archive.FROM_EXAMPLES in loaded.signatures:
            requests[archive.FROM_EXAMPLES] = {archive.EXAMPLES: inputs.as_examples(batch)}
        if (failure := _failure(loaded, requests)) is None:
            with tf.io.TFRecordWriter(str(folder / _FILE)) as file:
                for signature, tensors in requests.items():
                    file.write(_as_log(signature, tensors))
            break
    return failure


def _columns(records: Any, specs: Any) -> list[Any]:
    names = [spec.name for spec in tf.nest.flatten(specs)]
    if isinstance(records, Mapping) and set(records) == set(names):
        return [records[name] for name in names]
    if isinstance(specs, tf.TensorSpec):
        return [records]
    if isinstance(specs, Mapping):
        pairs = [(records[key], specs[key]) for key in sorted(specs)]
    else:
        pairs = list(zip(records, specs, strict=True))
    return [column for pair in pairs for column in _columns(*pair)]


def _as_tensor(column: Any, spec: tf.TensorSpec) -> tf.Tensor:
    if spec.dtype == tf.string:
        values = column.numpy() if isinstance(column, tf.Tensor) else np.asarray(column, object)
    else:
        values = np.asarray(column, spec.dtype.as_numpy_dtype)
    if spec.shape.rank == 2 and spec.shape[1] == 1 and np.ndim(values) == 1:  # As Keras allows.
        values = values[:, None]
    tensor = tf.constant(values, spec.dtype)
    spec.shape.assert_is_compatible_with(tensor.shape)
    return tensor


def _made_up(specs: Any, free_length: int) -> Batch:
    def ones(spec: tf.TensorSpec) -> tf.Tensor:
        sizes = [None] if spec.shape.rank is None else spec.shape.as_list()
        shape = [size or (free_length if axis else 1) for axis, size in enumerate(sizes)]
        return tf.fill(shape, "1") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    return {spec.name: ones(spec) for spec in tf.nest.flatten(specs)}


def _failure(loaded: Any, requests: Mapping[str, Batch]) -> str | None:
    try:
        for signature, tensors in requests.items():
            loaded.signatures[signature](**tensors)
    except tf.errors.OpError as error:
        return error.message.strip()
    return None


def _as_log(signature: str, tensors: Batch) -> bytes:
    entries = [
        {"key": name, "value": tf.make_tensor_proto(value.numpy(), value.dtype).SerializeToString()}
        for name, value in tensors.items()
    ]
    request = {"model_spec": {"signature_name": signature}, "inputs": entries}
    return message("PredictionLog", predict_log={"request": request}).SerializeToString()
