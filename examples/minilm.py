"""Fine-tunes all-MiniLM-L6-v2 to sort diagnoses into the first 18 chapters of ICD-10-CM.

The texts are the code set's own descriptions (US National Center for Health Statistics), and stand
in for patients' notes. Infections, mental disorders and pregnancy get the stricter budget. The
encoder (Sentence Transformers) comes from Hugging Face, through KerasHub.
Run from the repository's root:  python -m examples.minilm --lora
"""

import argparse
import zlib
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import simple_icd_10_cm as icd

import tf_idp
from examples.hub import keras_hub

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
CHAPTERS, STRICT_CHAPTERS = range(1, 19), (1, 5, 15)

Records = tuple[list[str], np.ndarray]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    trained = parser.add_mutually_exclusive_group(required=True)
    trained.add_argument("--head", action="store_true", help="train only a linear head")
    trained.add_argument("--lora", action="store_true", help="train LoRA factors as well")
    parser.add_argument("--rank", type=int, default=4, help="LoRA's rank")
    parser.add_argument("--tokens", type=int, default=16, help="longer texts are cut off")
    parser.add_argument("--records", type=int, help="the most texts to train on, and to test on")
    parser.add_argument("--strict", type=float, default=1.0, help="ε of the sensitive chapters")
    parser.add_argument("--relaxed", type=float, default=4.0, help="ε of the others")
    parser.add_argument("--epochs", type=float, default=3, help="passes over the data")
    parser.add_argument("--learning-rate", type=float, help="Adam's; by default, to suit the mode")
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    return parser.parse_args(argv)


def diagnoses(*, held_out: bool, most: int | None = None) -> Records:
    """Texts and classes. A fifth of the categories are held out whole, as their texts are alike."""
    codes = {
        code: chapter - 1
        for chapter in CHAPTERS
        for code in icd.get_descendants(str(chapter))
        if icd.is_category_or_subcategory(code)
        and len(code) <= len("A00.0")
        and (zlib.crc32(code[:3].encode()) % 5 == 0) == held_out
    }
    chosen = np.random.default_rng(0).permutation(list(codes))[:most].tolist()
    return [icd.get_description(code) for code in chosen], np.array([codes[c] for c in chosen])


def consent(classes: np.ndarray) -> np.ndarray:
    return np.where(np.isin(classes + 1, STRICT_CHAPTERS), "strict", "relaxed")


def tokenized(texts: Sequence[str], length: int) -> dict[str, np.ndarray]:
    """The vocabulary is the pretrained one, so it reveals nothing about these texts."""
    tokenize = keras_hub.models.BertTextEmbedderPreprocessor.from_preset(
        PRESET, sequence_length=length
    )
    return {name: np.asarray(values, "int32") for name, values in tokenize(texts).items()}


def sentence_encoder() -> keras.Model:
    """Takes what `tokenized` returns, and gives the mean of the tokens' vectors."""
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
    return keras_hub.models.BertTextEmbedder(backbone, normalize=False)


def classifier(lora_rank: int | None) -> keras.Model:
    encoder = sentence_encoder()
    if lora_rank:
        encoder.backbone.enable_lora(lora_rank)  # Of the queries and values; it freezes the rest.
    else:
        encoder.trainable = False
    head = keras.layers.Dense(len(CHAPTERS), kernel_initializer="zeros", name="head")
    return keras.Model(encoder.input, head(encoder.output))


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    texts, classes = diagnoses(held_out=False, most=options.records)
    membership = consent(classes)
    # The code set is public, so it may be counted. Sizes of private groups must be known otherwise.
    budgets = {"strict": options.strict, "relaxed": options.relaxed}
    plan = tf_idp.calibrate(
        {
            name: tf_idp.Group(epsilon=epsilon, size=int(np.sum(membership == name)))
            for name, epsilon in budgets.items()
        },
        delta=1e-5,
        batch_size=min(256, len(texts) // 4),
        epochs=options.epochs,
        l2_norm_clip=1.0,
    )
    print(plan, end="\n\n")

    model = classifier(options.rank if options.lora else None)
    rate = options.learning_rate or (0.01 if options.lora else 0.03)
    model.compile(
        tf_idp.IndividualizedDPKerasAdam(plan, learning_rate=rate, physical_batch_size=320),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    batches = tf_idp.PoissonBatches((tokenized(texts, options.tokens), classes), plan, membership)
    print(tf_idp.check_model(model, batches), end="\n\n")
    model.fit(batches, epochs=plan.epochs)

    print(f"\nSpent: {model.optimizer.privacy_spent()}\n")
    texts, classes = diagnoses(held_out=True, most=options.records)
    test = tokenized(texts, options.tokens), classes
    print(tf_idp.evaluate_groups(model, test, consent(classes)))
    print(f"\nExported to {tf_idp.export(model, options.output / 'minilm')}")


if __name__ == "__main__":
    main()
