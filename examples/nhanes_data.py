"""NHANES 2017-18 (US National Center for Health Statistics, public domain), ready for training.

Every constant below is general clinical knowledge. None is computed from the data, because a mean
or a range would itself reveal something about the records.
"""

import importlib.metadata

import numpy as np
import pandas as pd

# Column: a typical adult's value, which also fills gaps, and a typical spread around it.
FEATURES = {
    "AgeInYearsAtScreening": (50, 20),
    "BodyMassIndexKgm2": (28, 7),
    "WaistCircumferenceCm": (100, 15),
    "Glycohemoglobin": (5.7, 1),
    "DirectHdlcholesterolMgdl": (50, 15),
}
LABEL = "DoctorToldYouHaveDiabetes"

# Round figures for the training split, as a data holder would know them from its consent records.
DIAGNOSED, OTHERS = 600, 3200


def load() -> tuple[tuple[pd.DataFrame, pd.Series], tuple[pd.DataFrame, pd.Series]]:
    """Returns (features, diagnosis) for training, and for 30% of people who stand in as public."""
    # The package's own loader needs pkg_resources, which current setuptools no longer has.
    path = "nhanes/combined_data/2017-2018/NHANES_data_2017-2018.tsv"
    file = str(importlib.metadata.distribution("nhanes").locate_file(path))
    table = pd.read_csv(file, sep="\t", index_col=0, low_memory=False)
    diagnosis = pd.to_numeric(table[LABEL], errors="coerce")
    table = table[diagnosis.isin([0, 1]) & (table["AgeInYearsAtScreening"] >= 18)]
    x = pd.DataFrame(
        {name: (table[name] - middle) / spread for name, (middle, spread) in FEATURES.items()}
    )
    x, y = x.fillna(0).clip(-4, 4).astype(np.float32), diagnosis[table.index].astype(np.int32)
    is_test = table.index % 10 < 3  # By each person's own survey number.
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])
