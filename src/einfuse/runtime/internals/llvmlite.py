"""What we assume of llvmlite beyond its documented interface. We use none of its private names."""

from __future__ import annotations

LIBRARY_PREFIX = "libllvmlite"
"""The start of its shared library's name. If that changes, threadpoolctl's limits pass us by."""
