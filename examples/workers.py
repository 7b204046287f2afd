"""Trains on several workers. Without TF_CONFIG, it starts two of itself on this machine.

Run from the repository's root:  python -m examples.workers
"""

import json
import os
import socket
import subprocess
import sys

import numpy as np

import tf_idp


def train() -> None:
    import keras
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Before anything else of TensorFlow's.
    is_chief = strategy.cluster_resolver.task_id == 0

    # Synthetic records. Every worker must have the same ones, in the same order.
    x = np.random.default_rng(0).normal(size=(5000, 8)).astype("float32")
    y = (x[:, 0] + x[:, 1] > 0).astype("float32")
    groups = {
        "strict": tf_idp.Group(epsilon=0.5, size=2000),
        "relaxed": tf_idp.Group(epsilon=4.0, size=2000),
    }
    plan = tf_idp.calibrate(groups, delta=1e-5, batch_size=256, epochs=3, l2_norm_clip=1.0)
    batches = tf_idp.PoissonBatches((x[:4000], y[:4000]), plan, ["strict", "relaxed"] * 2000)

    with strategy.scope():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, "sigmoid")])
        optimizer = tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=1.0)
        model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    public = x[4000:], y[4000:]
    model.fit(batches, epochs=plan.epochs, validation_data=public, verbose=2 if is_chief else 0)
    if is_chief:
        print(model.optimizer.privacy_spent())
        print("Exported to", tf_idp.export(model, "savedmodels/workers"))
    # The chief coordinates the others, and they wait here until it has exported.
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), axis=None)


def launch(count: int = 2) -> int:
    sockets = [socket.create_server(("localhost", 0)) for _ in range(count)]
    cluster = {"worker": [f"localhost:{each.getsockname()[1]}" for each in sockets]}
    for each in sockets:
        each.close()
    workers = []
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, "-m", "examples.workers"]
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
        return next((code for code in (each.wait() for each in workers) if code), 0)
    finally:
        for each in workers:
            each.kill()


if __name__ == "__main__":
    sys.exit(train() if "TF_CONFIG" in os.environ else launch())
