"""A made-up export in the layout of the NACC Uniform Data Set, with planted drug effects.

    python -m benchmarks.nacc_export            # estimates against the planted effects
    python -m benchmarks.nacc_export FILE.csv   # write an export

Vascular risk and cognitive decline drive prescriptions, dementia, death and drop-out, and the
file records both, so adjusting for its columns can recover the effects and a crude comparison
cannot. The other columns are noise, with each column's own missing codes.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from sktemporal_causal import GFormula
from sktemporal_causal.datasets._cohort import code_table
from sktemporal_causal.datasets.nacc import load_nacc

# What each drug in use at a visit adds to the log odds of dementia at the next.
LOG_ODDS = {"statin": -0.8, "antihypertensive": -0.4, "nsaid": 0.0}
VISITS = 7
LAST_DAY = pd.Timestamp("2023-12-31")
STATINS = ["ATORVASTATIN", "SIMVASTATIN", "EZETIMIBE-SIMVASTATIN", "AMLODIPINE/ATORVASTATIN"]
OTHER_DRUGS = ["NYSTATIN", "CILASTATIN-IMIPENEM", "FENOFIBRATE", "OMEPRAZOLE", "*Not Codable*"]
# The code for "unknown", by the top of a column's range.
UNKNOWN = {1: 9, 2: 9, 3: 9, 4: 9, 15: 88, 36: 99, 87: 99, 87.9: 88.8, 100: 888.8, 140: 888}
UNKNOWN |= {150: 997, 160: 888, 300: 996, 400: 888}


def simulate(rng: np.random.Generator, mci: np.ndarray, forced: dict[str, int]) -> pd.DataFrame:
    """Return a row a participant and visit until dementia or death, with nobody dropping out."""
    n = len(mci)
    age, vascular = rng.integers(58, 88, n), rng.normal(size=n)
    decline = np.where(mci, rng.gamma(4, 0.4, n), rng.gamma(1, 0.2, n))
    using = dict.fromkeys(LOG_ODDS, np.zeros(n))
    alive, demented, rows = np.ones(n, bool), np.zeros(n, bool), []
    for visit in range(VISITS):
        pressure = np.clip(np.round(135 + 15 * (vascular + 0.5 * rng.normal(size=n))), 70, 230)
        boxes = np.clip(np.round(2 * decline) / 2, 0, 18)
        risk = (pressure - 135) / 15
        for drug in LOG_ODDS:
            habit = 3 * using[drug] - 1.5 if visit else 0
            chosen = rng.random(n) < expit(0.8 * risk + 0.3 * boxes - 0.5 + habit)
            using[drug] = np.full(n, forced[drug]) if drug in forced else chosen
        dies = rng.random(n) < expit(-3.4 + 0.3 * risk + 0.04 * (age - 73))
        state = {"person": np.arange(n), "visit": visit, "mci": mci, "NACCAGEB": age}
        state |= {"BPSYS": pressure, "CDRSUM": boxes, "demented": demented, "dies": dies, **using}
        rows.append(pd.DataFrame(state)[alive])
        odds = -3.2 + 0.6 * mci + 0.7 * risk + 0.4 * boxes + 0.02 * (age - 73)
        odds += sum(LOG_ODDS[drug] * using[drug] for drug in LOG_ODDS)
        alive = alive & ~dies & ~demented
        demented = rng.random(n) < expit(odds)
        decline = decline + rng.gamma(1, np.where(mci, 0.3, 0.1))
    return pd.concat(rows).sort_values(["person", "visit"], ignore_index=True)


def true_effect(cohort: str = "mci", treatment: str = "statin", steps: int = 5) -> float:
    """Return the risk of dementia within `steps` visits if always treated, minus if never."""
    risks = []
    for plan in (1, 0):
        mci = np.full(100_000, cohort == "mci")
        rows = simulate(np.random.default_rng(0), mci, {treatment: plan})
        rows = rows[(rows["NACCAGEB"] > (50 if cohort == "mci" else 65)) & (rows["visit"] <= steps)]
        risks.append(rows["demented"].sum() / (rows["visit"] == 0).sum())
    return risks[0] - risks[1]


def make_export(n: int = 8_000, random_state: int = 0) -> pd.DataFrame:
    """Return the export of `n` participants, half of them with mild cognitive impairment."""
    rng = np.random.default_rng(random_state)
    rows = simulate(rng, rng.random(n) < 0.5, {})
    person, size = rows["person"], len(rows)
    gaps = pd.Series(rng.integers(300, 480, size) * (rows["visit"] > 0))
    days = gaps.groupby(person).cumsum()
    entry = rng.integers(0, 15 * 365, n)[person]
    dates = pd.Timestamp("2005-09-01") + pd.to_timedelta(entry + days, unit="D")
    death = (dates + pd.Timedelta(days=150)).where(rows["dies"]).groupby(person).transform("min")
    death = death.where(death <= LAST_DAY)
    leaves = pd.Series(rng.random(size) < expit(-3 + 0.2 * rows["CDRSUM"]))
    seen = (leaves.groupby(person).cumsum() - leaves == 0) & (dates <= LAST_DAY)

    version = np.where(dates < "2015-03-15", 2, 3)
    columns = {
        "NACCID": "NACC" + person.astype(str).str.zfill(6),
        "NACCADC": 1000 + person % 30,
        "PACKET": np.where(rows["visit"] == 0, "I", "F"),
        "FORMVER": version,
        "VISITMO": dates.dt.month,
        "VISITDAY": dates.dt.day,
        "VISITYR": dates.dt.year,
        "NACCVNUM": rows["visit"] + 1,
        "NACCFDYS": days,
        **_noise(rng, person.to_numpy(), skips_history=(version == 3) & (rows["visit"] > 0)),
        **rows[["NACCAGEB", "BPSYS", "CDRSUM"]],
        "NACCAGE": rows["NACCAGEB"] + days // 365,
        "NACCUDSD": np.select([rows["demented"], rows["mci"]], [4, 3], 1),
        "NACCALZD": np.select([rows["demented"], rows["mci"]], [1, person % 2], 8),
        **_medication(rng, rows),
        # These know the future.
        "NACCIDEM": (rows["demented"] & seen).groupby(person).transform("max").astype(int),
        "NACCAVST": seen.groupby(person).transform("sum"),
        "NACCDIED": death.notna().astype(int),
        "NACCYOD": death.dt.year.fillna(8888).astype(int),
        "NACCMOD": death.dt.month.fillna(88).astype(int),
    }
    return pd.DataFrame(columns)[seen].reset_index(drop=True)


def _noise(rng: np.random.Generator, person: np.ndarray, skips_history: np.ndarray) -> dict:
    columns = {}
    for entry in code_table("nacc_covariates").itertuples():
        if pd.isna(entry.levels):
            valid, unknown = np.arange(int(entry.low), int(entry.high) + 1), UNKNOWN.get(entry.high)
        else:
            valid, unknown = [int(level[0]) for level in entry.levels.split("|")], 9
        values = rng.choice(valid, len(person))
        values = np.where(rng.random(len(person)) < 0.03, unknown or 98, values)
        values = values if entry.kind == "visit" else values[person]
        columns[entry.column] = np.where(skips_history & (entry.kind == "history"), -4, values)
    return columns


def _medication(rng: np.random.Generator, rows: pd.DataFrame) -> dict:
    size = len(rows)
    has_form = rng.random(size) > 0.01
    other = rng.choice(OTHER_DRUGS, size)
    names = [
        other,
        np.where(rows["statin"], rng.choice(STATINS, size), ""),
        np.where(rows["antihypertensive"], "LISINOPRIL", ""),
        np.where(rows["nsaid"], "IBUPROFEN", ""),
        *[""] * 36,
    ]
    flags = {
        "ANYMEDS": 1,
        "NACCAMD": 1 + rows[list(LOG_ODDS)].sum(axis=1),
        "NACCLIPL": rows["statin"] | (other == "FENOFIBRATE"),
        "NACCAHTN": rows["antihypertensive"],
        "NACCNSD": rows["nsaid"],
    }
    return {f"DRUG{k + 1}": np.where(has_form, name, "") for k, name in enumerate(names)} | {
        column: np.where(has_form, np.asarray(flag, int), -4) for column, flag in flags.items()
    }


def crude_effect(data) -> float:
    """Return the share with dementia among those treated at the first visit, minus the others'."""
    treated = np.array([sequence[0] == 1 for sequence in data.A])
    demented = (data.endings == "dementia").to_numpy()
    return demented[treated].mean() - demented[~treated].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--participants", type=int, default=8_000)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if options.file:
        make_export(options.participants).to_csv(options.file, index=False)
        return
    results = {(cohort, drug): [] for cohort in ("mci", "normal") for drug in LOG_ODDS}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "export.csv"
        for seed in range(options.seeds):
            make_export(options.participants, seed).to_csv(file, index=False)
            for task, found in results.items():
                data = load_nacc(file, *task)
                estimate = GFormula(random_state=seed).fit(data.X, data.A, data.y).ate(data.X)
                found.append((estimate, crude_effect(data)))
    print("| Cohort | Treatment | Planted | GFormula | Crude |\n" + "|---" * 5 + "|")
    for task, found in results.items():
        cells = [f"{np.mean(runs):.3f} ± {np.std(runs):.3f}" for runs in np.transpose(found)]
        print("| " + " | ".join([*task, f"{true_effect(*task):.3f}", *cells]) + " |")


if __name__ == "__main__":
    main()
