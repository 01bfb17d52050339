"""Helpers that work on a real GPU and on the stand-in alike."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import einfuse as ef
from einfuse.execute import launcher
from einfuse.memory import layouts
from einfuse.planning.gpu import cublas, grid
from einfuse.runtime.cuda.device import get_device
from tests.gpu import standin

IS_REAL = bool(os.environ.get("EINFUSE_TEST_GPU"))
needs_standin = pytest.mark.skipif(IS_REAL, reason="looks inside the stand-in for the driver")
needs_hardware = pytest.mark.skipif(not IS_REAL, reason="needs a real GPU; see make gpu-check")


def driver():
    """The stand-in, unless the tests are to use a real GPU."""
    return None if IS_REAL else standin.install()


def upload(array, device="cuda:0"):
    """The array on a GPU with the strides that it has here, and with nothing either side of it."""
    view = ef.asarray(array)._view
    low, high = layouts.span(view.layout)
    span = ef.from_pointer(view.address + low, (high - low,), "uint8").to(device)
    return ef.Tensor._over(view._replace(storage=span._view.storage, offset=-low))


def download(tensor):
    return np.asarray(tensor.to("cpu"))


@contextmanager
def small_gpu(tight=True):
    """So few processors, and so little shared memory, that small operands are blocked and split."""
    device = get_device(0)
    sizes = {"processors": 3, "tasks_per_thread": 4, "resident_blocks": 4, "shared_bytes": 6 << 10}
    target = replace(
        device.target, **sizes, launch_cycles=50, single_sum_terms=16, workspace_bytes=1 << 20
    )
    launcher.records.clear()
    with (
        patch.object(device, "target", target if tight else device.target),
        patch.object(grid, "SMALL_BLOCK", 64 if tight else grid.SMALL_BLOCK),
        patch.object(cublas, "SMALLEST_SIDE", 2),
    ):
        yield
    launcher.records.clear()


def in_every_order(call):
    """The call's results on the host, which must not depend on the order that threads run in."""
    found = []
    for order in standin.emulator.ORDERS:
        if not IS_REAL:
            driver().thread_order = order
        results = call()
        found.append(
            list(map(download, results if isinstance(results, list | tuple) else [results]))
        )
    for other in found[1:]:
        assert [x.tobytes() for x in other] == [x.tobytes() for x in found[0]], "a race"
    return found[0] if isinstance(results, list | tuple) else found[0][0]
