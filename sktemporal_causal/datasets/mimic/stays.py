"""Each ICU stay's times and the facts about its patient."""

import numpy as np
import pandas as pd

from .._cohort import code_table
from .._icu_steps import DAY
from .database import Database

_YEAR = 365.2425 * DAY
# MIMIC-III moves the birth of those over 89 three centuries back. This is their median age.
_MASKED_AGE = 91.4
_GENDERS = {"F": "female", "M": "male"}


def read_stays(database: Database) -> pd.DataFrame:
    """Return a row a stay, ordered by patient and arrival.

    The columns include stay_id, subject_id, arrival, departure (or death, if earlier), age,
    gender, race and the diagnoses of tables/mimic_diagnoses.csv.
    """
    stays = _read_unique(database, "stays", "stay_id")
    for table, key in (("patients", "subject_id"), ("admissions", "admission_id")):
        rows = _read_unique(database, table, key)
        for stay_id in stays.loc[~stays[key].isin(rows[key]), "stay_id"][:1]:
            raise ValueError(
                f"{database.files[table]} has no row for ICU stay {stay_id}. It is cut off, or "
                f"from another release than {database.files['stays']}."
            )
        stays = stays.merge(rows, on=key)
    times = ["arrival", "departure", "birth", "admitted", "death"]
    stays[times] = stays[times].astype(float)
    if database.version == 3:
        age = (stays["admitted"] - stays["birth"]) / _YEAR
        age = age.mask(age > 200, _MASKED_AGE)
    else:
        year = pd.to_datetime(stays["admitted"] * 60, unit="s").dt.year
        age = stays["anchor_age"] + year - stays["anchor_year"]
    stays = stays.assign(
        age=age,
        departure=np.fmin(stays["departure"], stays["death"]),
        gender=stays["gender"].astype("string").str.strip().str.upper().map(_GENDERS),
        race=_race_groups(stays["race"].astype("string")),
        **_diagnoses(database, stays["admission_id"]),
    )
    return stays.sort_values(["subject_id", "arrival", "stay_id"], ignore_index=True)


def _read_unique(database: Database, table: str, key: str) -> pd.DataFrame:
    rows = database.query(table).dropna(subset=key).drop_duplicates()
    for value in rows.loc[rows[key].duplicated(), key][:1]:
        raise ValueError(f"{database.files[table]} has two different rows for the id {value}.")
    return rows


def _race_groups(labels: pd.Series) -> pd.Series:
    labels = labels.fillna("unknown").str.strip().str.upper()
    groups = pd.Series("other", index=labels.index)
    for entry in code_table("mimic_races").itertuples():
        groups[labels.str.startswith(entry.prefix)] = entry.race
    return groups


def _diagnoses(database: Database, admissions: pd.Series) -> dict[str, pd.Series]:
    codes = code_table("mimic_diagnoses", dtype={"prefix": str})
    found = database.query(
        "diagnoses",
        """SELECT DISTINCT admission_id, variable FROM source JOIN codes
        ON coalesce(source.icd_version, 9) = codes.icd_version
        AND starts_with(upper(trim(code)), prefix)""",
        codes=codes,
    )
    return {
        name: admissions.isin(found.loc[found["variable"] == name, "admission_id"])
        for name in codes["variable"].unique()
    }
