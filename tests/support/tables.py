"""Helpers for tests that train on small generated tables."""

import numpy as np
import pandas as pd


def write_table(frame, path, *overrides):
    """Write `frame`, whose target is `y`, and return the overrides that train on it."""
    frame.to_csv(path, index=False)
    return "data=csv", f"data.path={path}", "data.target=y", *overrides


def create_normal_table(row_count, seed=0):
    """Return three standard normal inputs and an independent target."""
    values = np.random.default_rng(seed).normal(size=(row_count, 4))
    return pd.DataFrame(values, columns=["a", "b", "c", "y"])


def create_patient_table(patient_count=60, visit_count=6):
    """Return visits whose inputs identify the patient, and a random label for each patient."""
    generator = np.random.default_rng(0)
    frame = create_normal_table(patient_count).assign(
        y=generator.choice(["ill", "well"], patient_count),
        patient_id=[f"P{index:03}" for index in range(patient_count)],
    )
    frame = pd.concat([frame] * visit_count).sample(frac=1, random_state=0, ignore_index=True)
    frame[["a", "b", "c"]] += generator.normal(scale=0.02, size=(len(frame), 3))
    return frame
