"""Builds the cohort from the parts that the other modules read."""

from collections.abc import Iterator
from datetime import timedelta
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn.utils import Bunch

from ...data import Panel
from .._cohort import Attrition, as_bunch
from .._icu_steps import HOUR, Steps, as_minutes
from ..arguments import check_choice
from .database import open_database
from .follow_up import FEATURES, TASKS, follow
from .readings import read_readings
from .sepsis import read_suspicions, sepsis_known_at
from .stays import read_stays
from .treatments import read_infusions, read_procedures, ventilation

_STATIC = ("age", "gender", "race", "metastatic_cancer", "diabetes", "height", "weight", "bmi")
_ADULT = 18
_PATIENTS_AT_ONCE = 1_000  # bounds the working copies of their charts


def load_mimic(
    path: str | PathLike[str],
    task: str = "vasopressor",
    *,
    step: str | timedelta = "6h",
    follow_up: str | timedelta = "48h",
    n_jobs: int | None = -1,
    progress: bool = True,
) -> Bunch:
    """Build a cohort of adults with sepsis from the raw tables of MIMIC-III or MIMIC-IV.

    Each patient's first Sepsis-3 stay counts. Its first step begins once the record meets all
    criteria and the patient has spent one `step` in the ICU. ``X[t]`` holds the last readings of
    the window before step t, ``A[t]`` says whether the treatment ran during the step, and ``y[t]``
    is the step's last reading, if it was taken after the treatment began. Leaving the ICU and
    death end a sequence, which the estimators treat as censoring. Nothing is written to disk.

    Parameters
    ----------
    path : path-like
        The folder of the download, with .csv or .csv.gz files in it or in hosp/ and icu/.
    task : {"vasopressor", "ventilation"}, default="vasopressor"
        Vasopressors against mean blood pressure, or mechanical ventilation against SpO2.
    step : str or timedelta, default="6h"
        From 1 to 24 hours.
    follow_up : str or timedelta, default="48h"
        From one step to 14 days. The defaults give 8 steps.
    n_jobs : int or None, default=-1
        The threads that read the files; -1 is one a core.
    progress : bool, default=True
        Show a progress bar if reading takes more than two seconds.

    Returns
    -------
    Bunch
        X : Panel
            27 time-varying columns, 8 static ones and "treated_at_baseline", which is the
            treatment in the window before the first step. Ids are ICU stay ids, and times are
            hours since the first step.
        A, y : ndarray of shape (n,), holding an array of shape (T_i,) a stay
            They have shape (n, T) if all stays are equally long. NaN in `y` is not measured.
        stays : DataFrame
            The stay_id, subject_id and first_step (a date and time) of each patient in `X`.
        DESCR : str
            The question.
        attrition : DataFrame
            How many stays each rule removed.
    """
    check_choice("task", task, list(TASKS))
    minutes = as_minutes("step", step, longest="24h")
    n_steps = as_minutes("follow_up", follow_up, longest="14D") // minutes
    if not n_steps:
        raise ValueError(f"follow_up must be at least one step ({step}); got {follow_up!r}.")
    path = Path(path).expanduser()

    with open_database(path, effective_n_jobs(n_jobs), progress) as database:
        version, stays = database.version, read_stays(database)
        attrition = Attrition(path, "ICU stays in the files", len(stays))
        stays = attrition.keep(f"aged {_ADULT} or more", stays, stays["age"] >= _ADULT)
        timed = stays["departure"] >= stays["arrival"]
        stays = attrition.keep("known times of arrival and departure", stays, timed)
        suspicions = read_suspicions(database, stays)
        stays = attrition.keep("suspected infection", stays, stays.index.isin(suspicions["stay"]))
        events = [read_infusions(database, stays), read_procedures(database, stays)]
        skip = [] if (task, version) == ("ventilation", 3) else ["ventilator"]
        tables = [
            read_readings(database, name, stays, skip) for name in ("outputs", "labs", "chart")
        ]

    entered, steps = [], []
    for batch in _batches(stays):
        readings = pd.concat([_rows_of(batch, table) for table in tables], ignore_index=True)
        pairs, infusions, procedures = (_rows_of(batch, rows) for rows in (suspicions, *events))
        batch = _entry(batch, sepsis_known_at(batch, pairs, readings, infusions), minutes)
        if batch["first"].any():
            if task == "vasopressor":
                exposures = infusions[infusions["vasopressor"]]
            else:
                exposures = ventilation(version, readings, procedures)
            part, facts = follow(batch[batch["first"]], readings, exposures, task, minutes, n_steps)
            batch = batch.join(facts)
            steps.append(part)
        entered.append(batch)

    stays = pd.concat(entered)
    stays = attrition.keep("SOFA of 2 or more near the suspicion", stays, stays["entry"].notna())
    stays = attrition.keep("in the ICU at the first step", stays, stays["present"])
    stays = attrition.keep("the patient's first such stay", stays, stays["first"])
    return _pack(stays, steps, task, minutes, version, attrition)


def _batches(stays: pd.DataFrame) -> Iterator[pd.DataFrame]:
    patient = pd.factorize(stays["subject_id"])[0]
    return (batch for _, batch in stays.groupby(patient // _PATIENTS_AT_ONCE))


def _rows_of(batch: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["stay"].between(batch.index[0], batch.index[-1])]


def _entry(stays: pd.DataFrame, sepsis_known: pd.Series, step: int) -> pd.DataFrame:
    """Add the minute of the first step, and whether the stay reaches it and is the first to."""
    entry = sepsis_known.reindex(stays.index).clip(lower=step)
    present = stays["arrival"] + entry < stays["departure"]
    first = present & (present.groupby(stays["subject_id"]).cumsum() == 1)
    return stays.assign(entry=entry, present=present, first=first)


def _pack(
    stays: pd.DataFrame,
    parts: list[Steps],
    task: str,
    step: int,
    version: int,
    attrition: Attrition,
) -> Bunch:
    treatment, outcome, described = TASKS[task]
    steps = Steps(*map(np.concatenate, zip(*parts, strict=True)))
    X = Panel(
        steps.values,
        lengths=stays["steps"],
        static=stays[[*_STATIC, "treated_at_baseline"]],
        times=steps.hours,
        treatments=steps.treatments,
        outcomes=steps.outcomes,
        ids=stays["stay_id"].to_numpy(np.int64),
        feature_names=FEATURES,
        treatment_names=[task],
        outcome_name=outcome,
        id_name="stay_id",
        time_name="hours",
    )
    question = (
        f"The effect of {treatment}, in steps of {step / HOUR:g} h from when the record shows "
        f"sepsis, on each step's last {described}. Data: MIMIC-{'IV' if version == 4 else 'III'}."
    )
    cohort = as_bunch(X, None, question, attrition)
    began = (stays["arrival"] + stays["entry"]).to_numpy(np.int64).astype("datetime64[m]")
    keys = stays[["stay_id", "subject_id"]].astype(np.int64).reset_index(drop=True)
    cohort.stays = keys.assign(first_step=began)
    return cohort
