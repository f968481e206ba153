"""Turns the charts of selected stays into the variables of a task."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._icu_steps import Steps, on_steps
from .readings import VARIABLES, glasgow_coma_scale, select


class Task(NamedTuple):
    """A treatment in words, and its outcome as a variable and in words."""

    treatment: str
    outcome: str
    described: str


TASKS = {
    "vasopressor": Task("vasopressors", "mean_bp", "mean blood pressure (mmHg)"),
    "ventilation": Task("mechanical ventilation", "spo2", "oxygen saturation (SpO2, %)"),
}
FEATURES = (
    *("temperature", "heart_rate", "systolic_bp", "diastolic_bp", "mean_bp", "respiratory_rate"),
    *("spo2", "gcs", "sodium", "chloride", "magnesium", "glucose", "urea_nitrogen", "creatinine"),
    *("urine", "white_cells", "bands", "c_reactive_protein", "hemoglobin", "hematocrit"),
    *("anion_gap", "platelets", "ptt", "pt", "inr", "bicarbonate", "lactate"),
)


def follow(
    stays: pd.DataFrame,
    readings: pd.DataFrame,
    exposures: pd.DataFrame,
    task: str,
    step: int,
    n_steps: int,
) -> tuple[Steps, pd.DataFrame]:
    """Return the steps of some stays, and what else their charts say about each."""
    left = stays["departure"] - stays["arrival"] - stays["entry"]
    lengths = np.minimum(np.ceil(left / step), n_steps).to_numpy(np.int64)
    readings = _since_entry(stays, readings, ["minute"])
    readings = readings[readings["minute"] < n_steps * step]
    # The verbal score says whether a tube is in, which would give ventilation away.
    gcs = glasgow_coma_scale(readings, verbal=task != "ventilation")
    columns = pd.Index(FEATURES).get_indexer(VARIABLES.categories)
    features = readings.assign(variable=columns[readings["variable"].cat.codes])
    features = pd.concat(
        [features[features["variable"] >= 0], gcs.assign(variable=FEATURES.index("gcs"))]
    )
    exposures = _since_entry(stays, exposures, ["start", "end"])
    steps, before = on_steps(features, exposures, lengths, step, FEATURES, TASKS[task].outcome)

    facts = pd.DataFrame({"steps": lengths, "treated_at_baseline": before})
    for name in ("height", "weight"):
        rows = select(readings, name).sort_values(["minute", "value"])
        facts[name] = rows[rows["minute"] < 0].groupby("stay")["value"].first()
    facts["bmi"] = facts["weight"] / (facts["height"] / 100) ** 2
    return steps, facts.set_axis(stays.index)


def _since_entry(stays: pd.DataFrame, rows: pd.DataFrame, times: list[str]) -> pd.DataFrame:
    """Keep the rows of `stays`, with `stay` as a position and times counted from the first step."""
    position = stays.index.get_indexer(rows["stay"])
    rows, position = rows[position >= 0], position[position >= 0]
    entry = stays["entry"].to_numpy(np.int64)[position]
    return rows.assign(stay=position, **{name: rows[name] - entry for name in times})
