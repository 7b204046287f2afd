"""Times whole private steps, taking turns with plain Keras and with each peer's fastest mode.

Run on an idle machine:  python -m benchmarks.speed [--peers .peers] [model ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.contenders import ONEDNN, Contender, Figures, header, row, take_turns
from benchmarks.speed.workload import MODELS

# Each peer's requirements and modes.
PEERS = {
    "tf-privacy": (
        ["tensorflow==2.15.1", "tensorflow-privacy==0.9.0", "setuptools<80"],
        ["fast clipping", "fast clipping, XLA", "vectorized", "vectorized, XLA"],
    ),
    "opacus": (["torch==2.13.0", "opacus==1.6.0"], ["ghost", "hooks", "ew"]),
    "jax-privacy": (
        ["jax==0.10.2", "jax-privacy==2.0.0"],
        ["microbatch 1", "microbatch 4", "microbatch 32"],
    ),
}


def peer(name: str, folder: Path, model: str, mode: str) -> Contender:
    python, installed = folder / name / "bin/python", folder / name / "installed"
    if not installed.exists():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[name][0]], check=True)
        installed.touch()
    return Contender(f"with_{name.replace('-', '_')}", python, model=model, mode=mode)


def fastest_mode(name: str, folder: Path, model: str) -> str | None:
    """Tries each mode once. The trials are kept in `folder`; delete that file to repeat them."""
    path = folder / "trials.json"
    trials = json.loads(path.read_text()) if path.exists() else {}
    # TF Privacy has no fast clipping for convolutions, and would fall back.
    modes = [mode for mode in PEERS[name][1] if not ("cnn" in model and "fast" in mode)]
    for mode in modes:
        if (key := f"{model}, {name}, {mode}") not in trials:
            # Once a mode has worked, one that takes far longer to answer is given up.
            earlier = [trials.get(f"{model}, {name}, {each}") for each in modes]
            best = min((each for each in earlier if isinstance(each, float)), default=None)
            patience = None if best is None else 40 + best / 250
            with peer(name, folder, model, mode) as contender:
                try:
                    trials[key] = contender.round(
                        max(1, MODELS[model][2] // 10), patience
                    ).milliseconds
                except RuntimeError as error:
                    trials[key] = str(error).strip().splitlines()[-1]
            print(f"{key}: {trials[key]}", file=sys.stderr)
            path.write_text(json.dumps(trials, indent=1))
    times = {mode: trials[f"{model}, {name}, {mode}"] for mode in modes}
    return min((m for m in modes if isinstance(times[m], float)), key=times.get, default=None)


def cell(figures: Figures | None, mode: str | None = None) -> str:
    if figures is None:
        return "fails"
    return f"{figures.milliseconds:,.1f} ms, {figures.megabytes:,.0f} MB" + f" ({mode})" * bool(
        mode
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--peers", type=Path, help="a folder in which to install and run the peers")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    peers, devices = list(PEERS) if options.peers else [], set()
    folder = (options.peers or Path()).absolute()
    header("Model", "Plain", "tf_idp", *peers, "Over plain", *["Over best peer"] * bool(peers))
    for model in options.models or MODELS:
        modes = {name: fastest_mode(name, folder, model) for name in peers}
        contenders = {
            "plain": Contender("with_keras", model=model, private=False),
            "ours": Contender("with_keras", model=model, private=True),
        } | {name: peer(name, folder, model, mode) for name, mode in modes.items() if mode}
        found = take_turns(contenders, MODELS[model][2], options.rounds)
        devices |= {f"{name}: {figures.device}" for name, figures in found.items()}
        plain, ours = found.pop("plain"), found.pop("ours")
        others = [plain, *sorted(found.values())[:1]]
        cells = (cell(found.get(name), modes[name]) for name in peers)
        ratios = (f"{ours.milliseconds / each.milliseconds:.2f}" for each in others)
        row(model, cell(plain), cell(ours), *cells, *ratios)
    print(f"\n{', '.join(sorted(devices))}; TF_ENABLE_ONEDNN_OPTS={ONEDNN}")


if __name__ == "__main__":
    main()
