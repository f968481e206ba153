"""Keeping SciPy's linear algebra from competing with NumPy's for the cores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from threading import Lock

import scipy.linalg
from threadpoolctl import ThreadpoolController

_lock, _limit, _holders = Lock(), ExitStack(), 0


@cache
def _scipy_pool() -> ThreadpoolController:
    """Return the thread pool of the BLAS in SciPy's wheel; a shared BLAS is left out."""
    pools, home = ThreadpoolController(), str(Path(scipy.__file__).resolve().parent)
    paths = [pool["filepath"] for pool in pools.info()]
    return pools.select(filepath=[path for path in paths if path.startswith(home)])


@contextmanager
def serial_scipy() -> Iterator[None]:
    """Hold SciPy's own BLAS to one thread, as a context or a decorator.

    Fits alternate NumPy's large products with SciPy's small solves. Each library has its own
    threads, which spin while they wait and so slow the other's down.
    """
    global _holders
    # The limit is one for the process, so only the last thread to leave may lift it.
    with _lock:
        if not _holders:
            _limit.enter_context(_scipy_pool().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()
