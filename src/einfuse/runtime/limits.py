"""Lets threadpoolctl limit our threads, as it does those of BLAS and OpenMP."""

from __future__ import annotations

from importlib import import_module

import threadpoolctl

from einfuse.runtime import pool
from einfuse.runtime.internals.llvmlite import LIBRARY_PREFIX


class Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "einfuse"
    filename_prefixes = (LIBRARY_PREFIX,)
    """It finds a pool by a library that is loaded, and this is the only one that we have."""

    def get_num_threads(self) -> int:
        return pool.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        pool.set_num_threads(min(max(num_threads, 1), pool.MAX_THREADS))

    def get_version(self) -> str:
        return str(import_module("einfuse").__version__)
