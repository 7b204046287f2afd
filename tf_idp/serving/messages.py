"""The few fields of TF Serving's protocol buffers that an export needs.

Names and numbers are those of `tensorflow_serving/apis` and `tensorflow_serving/config`; the tests
parse what is written with the real messages. Declaring them here keeps `tensorflow-serving-api`,
which pins its own TensorFlow version, out of the core install.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field's number and type; a list is a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "PredictionLog": {"predict_log": (6, "PredictLog")},
    "PredictLog": {"request": (1, "PredictRequest")},
    "PredictRequest": {"model_spec": (1, "ModelSpec"), "inputs": (2, ["Input"])},
    "ModelSpec": {"name": (1, str), "signature_name": (3, str)},
    "Input": {"key": (1, str), "value": (2, bytes)},  # A map's entry, with a `TensorProto`.
    "ModelServerConfig": {"model_config_list": (1, "ModelConfigList")},
    "ModelConfigList": {"config": (1, ["ModelConfig"])},
    "ModelConfig": {"name": (1, str), "base_path": (2, str), "model_platform": (4, str)},
}


def message(kind: str, /, **fields: Any) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(kind))(**fields)


@functools.cache
def _pool() -> Any:
    """A pool of its own, so that nothing clashes with the real messages."""
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", syntax="proto3")
    for kind, fields in _MESSAGES.items():
        declared = file.message_type.add(name=kind)
        for name, (number, held) in fields.items():
            field = declared.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if isinstance(held, list):
                field.label, held = field.LABEL_REPEATED, held[0]
            if isinstance(held, str):
                field.type, field.type_name = field.TYPE_MESSAGE, f".{held}"
            else:
                field.type = field.TYPE_STRING if held is str else field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
