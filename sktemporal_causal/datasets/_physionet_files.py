"""Finds and reads the files of the PhysioNet 2012 challenge."""

import io
import re
import tarfile
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

_SET = re.compile(r"(set-[abc])(\.zip|\.tar\.gz|\.tgz)?", re.IGNORECASE)
_RECORD = re.compile(r"(?:.*/)?(\d+)\.txt", re.IGNORECASE)
_HEADER = b"time,parameter,value"
_NEW_FILE = "@"


def read_records(path: Path) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the record ids in rising order, and the rows (stay, minute, parameter, value)."""
    records: dict[int, tuple[str, bytes]] = {}
    for source in _find_sets(path):
        found = list(_read_set(source))
        if not found:
            raise ValueError(f"{source} holds no record files such as 132539.txt.")
        for number, name, text in found:
            # One set may lie there twice, packed and unpacked.
            other, known = records.setdefault(number, (name, text))
            if known != text:
                raise ValueError(f"{name} and {other} are different copies of one record.")
    ids = np.array(sorted(records))
    return ids, _parse([records[number] for number in ids])


def read_deaths(path: Path, ids: np.ndarray) -> np.ndarray:
    """Return whether each stay ended in death in hospital, from the outcome files."""
    folder = path.parent if path.is_file() or _SET.fullmatch(path.name) else path
    died: dict[int, float] = {}
    for file in sorted(folder.iterdir()):
        if re.fullmatch(r"outcomes-[abc]\.txt", file.name, re.IGNORECASE):
            try:
                table = pd.read_csv(file, usecols=["RecordID", "In-hospital_death"], dtype=float)
            except ValueError as error:
                raise ValueError(f"{file} is not an outcome file as released: {error}") from error
            died.update(zip(table["RecordID"], table["In-hospital_death"], strict=True))
    deaths = pd.Series(died, dtype=float).reindex(ids)
    for number in deaths.index[~deaths.isin([0, 1])][:1]:
        raise ValueError(
            f"outcome='death' needs In-hospital_death for record {number}, but the Outcomes-*.txt "
            f"file of its set is missing from {folder}, or cut off."
        )
    return deaths.to_numpy()


def _find_sets(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file():
        return [path]
    return sorted(child for child in path.iterdir() if _SET.fullmatch(child.name)) or [path]


def _read_set(source: Path) -> Iterator[tuple[int, str, bytes]]:
    """Yield each record's id, its name for messages, and its text."""
    try:
        if source.is_dir():
            for file in source.iterdir():
                if file.is_dir() and _SET.fullmatch(file.name):
                    yield from _read_set(file)
                elif match := _RECORD.fullmatch(file.name):
                    yield int(match[1]), str(file), file.read_bytes()
        elif source.suffix.lower() == ".zip":
            with zipfile.ZipFile(source) as zipped:
                for name in zipped.namelist():
                    if match := _RECORD.fullmatch(name):
                        yield int(match[1]), f"{name} in {source}", zipped.read(name)
        else:
            with tarfile.open(source, "r:gz") as tar:
                for member in tar:
                    if (match := _RECORD.fullmatch(member.name)) and member.isfile():
                        content = tar.extractfile(member)
                        assert content is not None
                        yield int(match[1]), f"{member.name} in {source}", content.read()
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(
            f"{source} is cut off, or is not a .zip or .tar.gz set: {error}"
        ) from error


def _parse(records: list[tuple[str, bytes]]) -> pd.DataFrame:
    """Parse all records in one call, which is many times faster than a call each."""
    parts = []
    for name, text in records:
        header, _, body = text.removeprefix(BOM_UTF8).partition(b"\n")
        if header.strip().replace(b'"', b"").lower() != _HEADER:
            raise ValueError(f"{name} must begin with the line Time,Parameter,Value.")
        parts += [f"\n00:00,{_NEW_FILE},0\n".encode(), body]
    try:
        return _parse_rows(b"".join(parts))
    except ValueError as error:
        if len(records) == 1:
            raise ValueError(f"{records[0][0]} is cut off or damaged: {error}") from error
    # Halving finds the faulty file, whose own parse raises.
    half = len(records) // 2
    _parse(records[:half])
    _parse(records[half:])
    raise ValueError("The record files are damaged: a quotation mark is left open.")


def _parse_rows(text: bytes) -> pd.DataFrame:
    types = {"time": "category", "parameter": "category", "value": float}
    blank = ["", "NaN", "nan"]  # Not "NA", which is sodium.
    rows = pd.read_csv(
        io.BytesIO(text), names=list(types), dtype=types, na_values=blank, keep_default_na=False
    ).dropna(how="all")
    if rows[["time", "value"]].isna().any(axis=None):
        raise ValueError("a line lacks its time or value.")
    times = rows["time"].cat.categories
    clock = times.str.extract(r"^\s*(\d+):([0-5]\d)(?::00)?\s*$").astype(float)
    minutes = (clock[0] * 60 + clock[1]).to_numpy()
    for time in times[np.isnan(minutes)][:1]:
        raise ValueError(f"the time {time!r} is not HH:MM.")
    return pd.DataFrame(
        {
            "stay": (rows["parameter"] == _NEW_FILE).cumsum() - 1,
            "minute": minutes[rows["time"].cat.codes],
            "parameter": rows["parameter"],
            "value": rows["value"],
        }
    )
