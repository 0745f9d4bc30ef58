"""Runs jobs in a process pool, and caches slow results in `.cache/`."""

import functools
import hashlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tests.support.targets import ROOT

CACHE_DIRECTORY = ROOT / ".cache"
WORKER_COUNT = int(os.environ.get("WORKERS", os.cpu_count()))


def load_or_compute_array(compute, *key):
    path = CACHE_DIRECTORY / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.npy"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.save(temporary_path := path.with_suffix(f".{os.getpid()}.npy"), compute())
        temporary_path.replace(path)
    return np.load(path)


@functools.cache
def _get_process_pool():
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("spawn"))


@functools.cache
def submit_job(function, *arguments, **settings):
    """Return a future for the call. Identical calls run only once."""
    return _get_process_pool().submit(function, *arguments, **settings)
