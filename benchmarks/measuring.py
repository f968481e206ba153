"""Wall-clock time and peak memory."""

import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor


def timed(job, *args, **keywords):
    """Return the seconds that one call takes."""
    began = time.perf_counter()
    job(*args, **keywords)
    return time.perf_counter() - began


def isolated(job, *args):
    """Run a job in a new process, and return its result and that process's peak GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, job, *args).result()


def _with_peak(job, *args):
    warnings.simplefilter("ignore")
    result, unit = job(*args), 2**30 if sys.platform == "darwin" else 2**20
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
