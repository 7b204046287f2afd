"""Exports give Keras's predictions under TensorFlow's C++ loader, with no Python package loaded."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import tf_idp
from tests.helpers import small_data
from tests.serving.models import NOTES, assert_close, clinical, private, tensors, warmup_requests
from tests.training.test_fit import recurrent, subclassed
from tf_idp.serving.inputs import as_examples

LIBRARY = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason=f"needs {LIBRARY.name}, as on Linux")


def in_cpp(*requests):
    """The answer to each (folder, signature, inputs), fed and fetched as TF Serving does."""
    jobs, names = [], []
    for folder, name, inputs in requests:
        saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        signature = saved.meta_graphs[0].signature_def[name]
        assert signature.method_name == "tensorflow/serving/predict"
        assert set(inputs) == set(signature.inputs)
        feeds = {
            signature.inputs[key].name: tf.make_tensor_proto(value).SerializeToString().hex()
            for key, value in inputs.items()
        }
        names.append(list(signature.outputs))
        fetches = [signature.outputs[key].name for key in names[-1]]
        jobs.append({"folder": str(folder), "feeds": feeds, "fetches": fetches})
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("c_loader.py"), LIBRARY]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert not {"keras", "tf_idp", "tensorflow", "numpy"} & set(printed["modules"])

    def array(dtype, shape, content):
        dtype = tf.as_dtype(dtype).as_numpy_dtype
        return np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)

    return [
        {key: array(*each) for key, each in zip(keys, answer, strict=True)}
        for keys, answer in zip(names, printed["answers"], strict=True)
    ]


def test_text_numbers_examples_and_warm_up_requests(tmp_path):
    model = clinical(tmp_path)
    labels = {"kind": np.arange(4), "stay": np.ones((4, 1))}
    model.fit(tf_idp.PoissonBatches((NOTES, labels), model.optimizer.plan), verbose=0)
    folder = tf_idp.export(model, tmp_path / "ä", top_k={"kind": 2}, example_signature=True)
    for file in list(tmp_path.glob("*.txt")):
        file.unlink()

    def expected(batch):
        y = model(tensors(batch))
        scores, labels = tf.math.top_k(y["kind"], 2)
        return {"kind_labels": labels, "kind_scores": scores, "stay": y["stay"]}

    warmups = warmup_requests(folder)
    many = {name: np.repeat(value, 250, axis=0) for name, value in NOTES.items()}
    answers = in_cpp(
        (folder, "serving_default", many),
        (folder, "serve", NOTES),
        (folder, "serving_examples", {"examples": as_examples(tensors(NOTES)).numpy()}),
        *((folder, name, inputs) for name, inputs in warmups.items()),
    )
    batches = [many, NOTES, NOTES, *[warmups["serving_default"]] * 2]
    for found, batch in zip(answers, batches, strict=True):
        assert_close(found, expected(batch))


@pytest.mark.slow
def test_subclassed_recurrent_half_precision_and_preprocessed_models(tmp_path):
    x, cases = small_data(3)[0], []

    def add(model, inputs, prepared, tolerance=1e-5, **options):
        expected = {"output_0": tf.cast(model(prepared), tf.float32)}
        folder = tf_idp.export(private(model), tmp_path, **options)
        cases.append(((folder, "serving_default", inputs), expected, tolerance))

    signature = [[tf.TensorSpec([None, 4], name=name) for name in "ab"]]
    add(subclassed()[0], {"a": x, "b": -x}, [x, -x], input_signature=signature)
    model, (tokens, _), _ = recurrent()
    add(model, {"inputs": tokens.astype("int32")}, tokens)
    for policy in "mixed_float16", "mixed_bfloat16":
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax", dtype=policy)])
        add(model, {"inputs": x}, x, 1e-2)

    def decoded(png):
        return tf.image.resize(tf.io.decode_png(png, 1), (4, 4)) / 255

    rng = np.random.default_rng(0)
    images = [tf.io.encode_png(rng.integers(0, 256, (n, 5, 1), "uint8")).numpy() for n in (3, 9)]
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(2, 3), layers.Flatten()])
    options = {"input_signature": [tf.TensorSpec([None], tf.string, "png")], "warmup": images}
    prepared = tf.stack([decoded(each) for each in images])
    add(model, {"png": images}, prepared, preprocess=decoded, **options)

    for found, (_, expected, tolerance) in zip(in_cpp(*(c[0] for c in cases)), cases, strict=True):
        assert_close(found, expected, tolerance)
