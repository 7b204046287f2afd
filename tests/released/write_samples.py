"""Stores one sample of each format, and what the release that wrote them reads from them.

Run it with a checkout of the release first on the path, and a new folder:
    PYTHONPATH=CHECKOUT python tests/released/write_samples.py tests/released/VERSION
"""

import json
import re
import shutil
import sys
from pathlib import Path

import keras
import numpy as np

import tf_idp

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y, TIERS = (X[:, 0] > 0).astype("int32"), ["strict", "relaxed"] * 32
RUN = {"batch_size": 16, "epochs": 2, "l2_norm_clip": 1.0}
PYTHON_BLOCK = re.compile(r"^```python\n.*?^```\n", re.S | re.M)


def groups(strict, relaxed):
    budgets = {"relaxed": relaxed, "strict": strict}
    return {name: tf_idp.Group(epsilon=epsilon, size=32) for name, epsilon in budgets.items()}


def network(*front):
    return keras.Sequential([keras.Input((4,)), *front, keras.layers.Dense(1, "sigmoid")])


def compiled(plan, *front, **options):
    model = network(*front)
    optimizer = tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=0.1, momentum=0.9, **options)
    model.compile(optimizer, "binary_crossentropy")
    return model


def trained(model, epochs, units=None):
    batches = tf_idp.PoissonBatches((X, Y), model.optimizer.plan, TIERS, units=units)
    model.fit(batches, epochs=epochs, verbose=0)
    return model


def state(model):
    return {
        "spent": model.optimizer.privacy_spent(),
        "statement": model.optimizer.privacy_statement(),
        "predictions": np.ravel(model(X[:4])).tolist(),
        "optimizer": [np.ravel(each).tolist() for each in model.optimizer.variables],
    }


def plans(folder):
    found = {}
    for name, accountant in ("plan_1.json", "rdp"), ("plan_2.json", "pld"):
        plan = tf_idp.calibrate(groups(1, 4), delta=1e-5, accountant=accountant, **RUN)
        (folder / name).write_text(plan.to_json(), "utf-8")
        found[name] = {"spent": plan.epsilons(), "statement": plan.statement()}
    return found


def checkpoints(folder):
    """Each is half-way through its plan."""
    plan = tf_idp.calibrate(groups(1, 4), delta=1e-5, **RUN)
    model = trained(compiled(plan), 1)
    model.save(folder / "half.keras")
    model.save_weights(folder / "half.weights.h5")
    found = state(model)
    model.compile("sgd", "mse")
    model.save(folder / "half_plain_optimizer.keras")
    return {"half": found}


def ledger_and_export(folder):
    """A ledger file with each kind of entry, and a model that is half-way through its last run."""
    people, file = np.arange(64), folder / "ledger_file.json"
    ledger = tf_idp.Ledger(file, groups=groups(3, 9), delta=1e-5, unit="person", create=True)
    shared = {"share": 0.2, "units": people}
    scaling = tf_idp.noisy_normalization(X, ledger, TIERS, bounds=([-3] * 4, [3] * 4), **shared)
    candidates, options = [0], {"metric": "accuracy", "mean_trials": 2, **shared, **RUN}
    tf_idp.tune(lambda plan, _: compiled(plan), candidates, (X, Y), ledger, TIERS, **options)
    plan = tf_idp.calibrate(groups(3, 9), delta=1e-5, after=ledger, **RUN)
    model = trained(compiled(plan, scaling, ledger=ledger), 1, people)
    model.save(folder / "half_in_ledger_file.keras")
    shutil.move(tf_idp.export(model, folder / "served", decimals=2), folder / "export")
    exported = tf_idp.read_statement(folder / "export")
    return {"ledger": state(model), "export": {"digest": exported.digest, "data": exported.data}}


def attack(model, train_shadow, folder):
    halves = (X[:32], Y[:32]), (X[32:], Y[32:]), (TIERS[:32], TIERS[32:])
    found = tf_idp.attack_model(model, *halves, train_shadow=train_shadow, shadows=4, folder=folder)
    return {name: each["lira"].auc.value for name, each in found.attacks.items()}


def shadows(folder):
    model = keras.models.load_model(folder / "half.keras")

    def train_shadow(*_):
        return trained(compiled(model.optimizer.plan), 1)

    return {"shadows": attack(model, train_shadow, folder / "shadows")}


def manual(folder):
    checkout = Path(tf_idp.__file__).parents[1]
    (folder / "manual").mkdir()
    for page in checkout / "README.md", *checkout.glob("docs/*.md"):
        if blocks := PYTHON_BLOCK.findall(page.read_text("utf-8")):
            (folder / "manual" / f"{page.stem}.txt").write_text("\n".join(blocks), "utf-8")
    return {}


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir()
    for write in plans, checkpoints, ledger_and_export, shadows, manual:
        expected |= write(folder)
    text = json.dumps(expected, indent=1, ensure_ascii=False)
    (folder / "expected.json").write_text(text + "\n", "utf-8")
