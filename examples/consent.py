"""From a consent spreadsheet, through tuning, training and a retraining, to one statement.

Run from the repository's root:  python -m examples.consent

The clinic is made up anew on every run, so its ledger is too. A real one is kept for good.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import keras
import numpy as np

import tf_idp

OFFERED = [1.0, 3.0, 8.0]  # The budgets on the consent form.
DELTA = 1e-6
# Age, body mass index and blood pressure. The ranges are general knowledge, not the data's.
BOUNDS = [18, 15, 80], [90, 50, 200]


def make_up_clinic(spreadsheet: Path, patients: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Writes each patient's consent, and returns their visits: patient, measurements, outcome."""
    rng = np.random.default_rng()
    chosen = rng.choice(OFFERED, patients, p=[0.3, 0.4, 0.3])
    rows = [f"P{number};{epsilon:.1f}".replace(".", ",") for number, epsilon in enumerate(chosen)]
    spreadsheet.write_text("\n".join(["ID;Epsilon", *rows]), "utf-8-sig")
    patient = np.repeat(np.arange(patients), rng.integers(1, 4, patients))
    health = rng.normal(size=(patients, 3))[patient] + rng.normal(0, 0.3, (len(patient), 3))
    outcome = health @ [1.5, 1.0, 2.0] + rng.logistic(size=len(patient)) > 0
    measurements = (health * [12, 4, 15] + [55, 28, 130]).astype("float32")
    return np.char.add("P", patient.astype(str)), measurements, outcome.astype("int32")


def run(folder: Path, output: Path, patients: int) -> None:
    ids, x, y = make_up_clinic(folder / "consent.csv", patients)

    table = tf_idp.read_budgets(folder / "consent.csv")
    groups, chosen = tf_idp.group_budgets(table.epsilons, units=table.ids, levels=OFFERED)
    group_of = dict(zip(table.ids, chosen, strict=True))
    membership = [group_of[each] for each in ids]
    path = folder / "ledger.json"
    ledger = tf_idp.Ledger(path, groups=groups, delta=DELTA, unit="person", create=True)

    def report(task: str) -> None:
        spent = ", ".join(f"{name} {epsilon:.3f}" for name, epsilon in ledger.epsilons().items())
        print(f"{task}. Spent so far: {spent}")

    report("Counted the groups")
    scaling = tf_idp.noisy_normalization(x, ledger, membership, units=ids, bounds=BOUNDS)
    report("Found means and variances")

    def new_model() -> keras.Model:
        return keras.Sequential([keras.Input((3,)), scaling, keras.layers.Dense(1, "sigmoid")])

    def compiled(model: keras.Model, plan: tf_idp.Plan, rate: float, **options) -> keras.Model:
        optimizer = tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=rate, **options)
        model.compile(optimizer, "binary_crossentropy")
        return model

    settings = {"batch_size": 512, "epochs": 3, "l2_norm_clip": 1.0}
    best = tf_idp.tune(
        lambda plan, rate: compiled(new_model(), plan, rate),
        [0.3, 1.0, 3.0],
        (x, y),
        ledger,
        membership,
        units=ids,
        metric="accuracy",
        **settings,
    )
    report(f"Chose the learning rate {best.candidate}")

    def train(model: keras.Model, run_groups: dict[str, tf_idp.Group]) -> None:
        plan = tf_idp.calibrate(run_groups, delta=DELTA, after=ledger, **settings)
        batches = tf_idp.PoissonBatches((x, y), plan, membership, units=ids)
        compiled(model, plan, best.candidate, ledger=ledger)
        model.fit(batches, epochs=plan.epochs, verbose=0)

    model = new_model()
    train(model, {n: dataclasses.replace(g, epsilon=g.epsilon / 3) for n, g in groups.items()})
    model.save_weights(folder / "first.weights.h5")
    report("Trained")

    scores = tf_idp.noisy_metrics(model, (x, y), ledger, membership, units=ids, share=0.2)
    for name, figures in scores.items():
        print(f"  {name}: accuracy {figures['accuracy']:.3f} ± {figures['accuracy_error']:.3f}")
    report("Validated")

    # Months later, in another process: the ledger file and the weights are all that is needed.
    ledger, model = tf_idp.Ledger(path), new_model()
    model.load_weights(folder / "first.weights.h5")
    train(model, dict(ledger.groups))
    report("Retrained with all that was left")

    print(f"\n{model.optimizer.privacy_statement()}")
    print(f"Exported to {tf_idp.export(model, output / 'consent')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    parser.add_argument("--patients", type=int, default=10_000, help="how many to make up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), options.output, options.patients)


if __name__ == "__main__":
    main()
