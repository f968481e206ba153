"""When each stay was on a drug or a ventilator, in minutes since arrival."""

import numpy as np
import pandas as pd

from .._cohort import code_table
from .._icu_steps import VENTILATION_GAP, episodes
from .database import Database
from .readings import select

_INTERVALS = """
SELECT stay, item, began - arrival AS start, ended - arrival AS "end"
FROM source JOIN stays USING (stay_id)
WHERE lower(trim(status)) IS DISTINCT FROM 'rewritten' AND began <= ended
"""
_POINTS = """
SELECT stay, drug, minute - arrival AS minute,
    CASE
        WHEN lower(trim(status)) = 'stopped' OR starts_with(lower(trim(status)), 'd/c') THEN 0
        WHEN rate_in_amount THEN amount
        ELSE rate
    END AS rate
FROM source JOIN stays USING (stay_id) JOIN items USING (item)
WHERE minute IS NOT NULL
"""


def read_infusions(database: Database, stays: pd.DataFrame) -> pd.DataFrame:
    """Return (stay, start, end, vasopressor, sofa); the last two say what the drug counts as."""
    drugs = code_table("mimic_drugs")
    frames = {"items": drugs, "stays": _keys(stays)}
    found = [database.query("infusions", _INTERVALS, **frames).merge(drugs[["item", "drug"]])]
    if "infusion_points" in database.files:
        points = database.query("infusion_points", _POINTS, **frames)
        for drug, rows in points.sort_values(["stay", "minute", "rate"]).groupby("drug"):
            # A row without a rate is no stop: the drug runs on, or stays off.
            rate = rows["rate"].groupby([rows["stay"], rows["minute"]]).transform("min")
            on = rate.groupby(rows["stay"]).ffill() > 0
            found.append(episodes(rows.assign(on=on), gap=np.inf).assign(drug=drug))
    roles = drugs[["drug", "vasopressor", "sofa"]].drop_duplicates()
    return pd.concat(found).merge(roles, on="drug")[["stay", "start", "end", "vasopressor", "sofa"]]


def read_procedures(database: Database, stays: pd.DataFrame) -> pd.DataFrame:
    """Return (stay, start, end, procedure) for ventilation and extubation."""
    items = code_table("mimic_procedures")
    return database.query("procedures", _INTERVALS, items=items, stays=_keys(stays)).merge(items)


def ventilation(version: int, readings: pd.DataFrame, procedures: pd.DataFrame) -> pd.DataFrame:
    """Return the episodes (stay, start, end) of mechanical ventilation."""
    if version == 4:
        return procedures[procedures["procedure"] == "ventilation"]
    # Half of MIMIC-III has no procedure records, so ventilator settings in the chart decide.
    settings = select(readings, "ventilator")
    extubations = procedures[procedures["procedure"] == "extubation"]
    entries = [
        settings.assign(on=settings["value"] == 1),
        extubations.assign(minute=extubations["start"], on=False),
    ]
    found = episodes(
        pd.concat([rows[["stay", "minute", "on"]] for rows in entries]), VENTILATION_GAP
    )
    return found[found["end"] - found["start"] > 1]  # A lone entry is no episode.


def _keys(stays: pd.DataFrame) -> pd.DataFrame:
    return stays[["stay_id", "arrival"]].assign(stay=stays.index).astype(np.int32)
