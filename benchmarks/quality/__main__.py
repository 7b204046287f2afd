"""Compares the methods, and writes the table and figure that the docs show.

Run from the repository's root:  python -m benchmarks.quality

Finished runs are kept in the results file, so the command resumes where it stopped. Delete that
file to measure everything again.
"""

import argparse
from pathlib import Path

from tqdm import tqdm

from benchmarks.quality import presentation
from benchmarks.quality.cells import all_cells
from benchmarks.quality.trials import Counts, Results, Trial
from tf_idp.storage.files import write_atomically

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/quality.jsonl")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="where the output goes")
    options = parser.parse_args()
    results, cells = Results(options.results), list(all_cells())
    bar = tqdm(cells, unit="row")

    def result(trial: Trial) -> Counts:
        counts = results.get(trial)
        if counts is None:
            bar.set_description(f"{trial.task.name}, {trial.method}, seed {trial.seed}")
            counts = trial.run()
            results.add(trial, counts)
        return counts

    rows = [presentation.Row(cell, cell.clip_norm(result), cell.accuracies(result)) for cell in bar]
    page = presentation.page(rows)
    write_atomically(options.docs / "results.md", page.encode())
    write_atomically(options.docs / "results.png", presentation.figure(rows))
    print(page)


if __name__ == "__main__":
    main()
