import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def open_data():
    """Return a function from an open data set's name to its folder, which skips without it."""

    def find(name):
        root = os.environ.get("SKTEMPORAL_CAUSAL_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"set SKTEMPORAL_CAUSAL_DATA to a folder that holds {name}")
        return Path(root) / name

    return find
