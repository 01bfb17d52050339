"""NVIDIA's assembler accepts our PTX, and finds enough registers for it."""

import numpy as np
import pytest

import einfuse as ef
from benchmarks import cases
from benchmarks.assembly import assemble, compile_case, find_ptxas, schedules
from einfuse.planning.gpu.schedules import GPU_SCHEDULES
from einfuse.planning.target import GPUS

pytestmark = [
    pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas"),
    pytest.mark.parametrize("target", ["sm_80", "sm_90"]),
]

MOST_SPILL_BYTES = 256
"""ptxas may spill a few values to fit another block on a multiprocessor. More means a bad tile."""
FORCED = {
    "thread": ["gsplat_project", "rotate_stiffness", "batched_trace"],
    "block": ["robot_compose", "triples_permutation", "fno_spectral"],
    "stream": ["kalman_predict", "coulomb_matvec", "moe_dispatch"],
    "cublas": ["gqa_attention", "pyscf_wvvvv", "fno_spectral"],
}


def assert_assembles(kernel, target):
    usages = assemble(kernel.source("ptx"), target)
    assert len(usages) == sum(schedule != "cublas" for schedule in schedules(kernel))
    for usage in usages:
        assert usage.registers > 0
        assert usage.spill_bytes <= MOST_SPILL_BYTES
        assert usage.shared_bytes <= GPUS[target].shared_bytes


@pytest.mark.parametrize("case", cases.load(), ids=lambda case: case.name)
def test_every_benchmark_case(case, target):
    assert_assembles(compile_case(case, target), target)


@pytest.mark.parametrize("schedule", GPU_SCHEDULES)
def test_every_schedule(schedule, target):
    for case in cases.load(FORCED[schedule]):
        kernel = compile_case(case, target, schedule)
        assert schedule in schedules(kernel), case.name
        assert_assembles(kernel, target)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gather_contract_scatter_operator(dtype, target):
    def mass(u, dofs, basis, weights):
        local = ef.einsum(
            "ai,bj,eab,ak,bl,ekl->eij", basis, basis, weights, basis, basis, ef.gather(u, dofs)
        )
        return ef.scatter_add(local, dofs, size=u.shape[0])

    u, basis, weights = (np.empty(shape, dtype) for shape in (90_000, (5, 4), (10_000, 5, 5)))
    kernel = ef.compile(mass, u, np.empty((10_000, 4, 4), "int32"), basis, weights, target=target)
    assert "steps fused" in kernel.explain()
    assert_assembles(kernel, target)


def test_bad_ptx_is_rejected(target):
    ptx = compile_case(cases.load(["batched_trace"])[0], target).source("ptx")
    with pytest.raises(RuntimeError, match="ptxas failed"):
        assemble(ptx.replace("ld.global", "ld.nowhere"), target)
