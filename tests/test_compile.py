"""`compile`, and the reuse of kernels between sizes."""

import re

import numpy as np
import pytest

import einfuse as ef
from einfuse.planning.target import TARGETS
from einfuse.runtime import host, jit
from tests.support import assert_matches, run_python

CHAIN = "nij,njk,nlk->nil"


def matrices(count):
    return [np.random.default_rng(n).random((count, 3, 3), np.float32) for n in range(3)]


def test_a_kernel_runs_on_other_operands():
    kernel = ef.compile(CHAIN, *matrices(5000))
    before = ef.cache_stats().compiled
    for count in (5000, 4999, 1001, 20_003):
        out = np.empty((count, 3, 3), np.float32)
        assert kernel(*matrices(count), out=out) is out
        assert_matches(out, CHAIN, matrices(count))
    assert ef.cache_stats().compiled == before


def test_explain_tells_order_fusion_schedule_and_cost():
    text = ef.compile(CHAIN, *matrices(5000), optimize=[(1, 2), (0, 1)], schedule="lanes").explain()
    assert "stage 1: lanes, 2 steps fused" in text
    assert text.index("n j k, n l k ->") < text.index("-> n i l")
    assert f"{2 * 2 * 27 * 5000:,} flops, {4 * 9 * 4 * 5000:,} bytes" in text


@pytest.mark.parametrize(
    ("target", "register"), [("avx512", "%zmm"), ("avx2", "%ymm"), ("neon", ".4s")]
)
def test_source_uses_the_targets_vectors(target, register):
    kernel = ef.compile(CHAIN, *matrices(5000), target=target, schedule="lanes")
    assert f"<{TARGETS[target].vector_bytes // 4} x float>" in kernel.source("llvm")
    assert register in kernel.source("asm")


def test_code_for_another_processor_is_not_run():
    foreign = next(name for name in TARGETS if name not in host.runnable_targets())
    with pytest.raises(ef.TargetError, match=f"cannot run code for {foreign}"):
        ef.compile(CHAIN, *matrices(9), target=foreign)(*matrices(9))


def test_unknown_names():
    with pytest.raises(ef.ArgumentError, match="no target 'z80'"):
        ef.compile(CHAIN, *matrices(9), target="z80")
    with pytest.raises(ef.ArgumentError, match="no schedule 'quick'"):
        ef.compile(CHAIN, *matrices(9), schedule="quick")
    with pytest.raises(ef.ArgumentError, match="'llvm' or 'asm'"):
        ef.compile(CHAIN, *matrices(9)).source("c")


def test_the_environment_overrides_the_target():
    weakest = list(host.runnable_targets())[-1]
    code = "print(ef.compile('i,i', [1.0], [2.0]).explain())"
    assert f"target {weakest}" in run_python(code, EINFUSE_TARGET=weakest)


def test_code_that_needs_a_missing_routine_is_refused():
    ir = "declare void @absent()\ndefine void @run() {\ncall void @absent()\nret void\n}"
    target = host.find_target()
    with pytest.raises(ef.TargetError, match="'absent'"):
        jit.Code(jit.compile_object(ir, target), target)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "batches"),
    [
        ("nab,nbc->nac", ["n44", "n44"], range(1, 1001)),
        ("abn,bcn->acn", ["33n", "33n"], range(1, 1001)),
        ("na,nb->ab", ["n5", "n6"], range(100, 100_100, 100)),
        (
            "pa,ab,pb->p",
            ["n7", "77", "n7"],
            np.random.default_rng(0).permutation(50_000)[:1000] + 1,
        ),
    ],
)
def test_a_thousand_batch_sizes_compile_at_most_four_kernels(subscripts, shapes, batches):
    pool = np.random.default_rng(0).random(100_100 * 16)
    before = ef.cache_stats().compiled
    for turn, batch in enumerate(batches):
        sizes = [[batch if letter == "n" else int(letter) for letter in shape] for shape in shapes]
        operands = [pool[: np.prod(shape)].reshape(shape) for shape in sizes]
        result = ef.einsum(subscripts, *operands)
        if turn % 37 == 0:
            assert_matches(result, subscripts, operands)
    assert ef.cache_stats().compiled - before <= 4


def test_small_extents_that_keep_changing_get_a_generic_kernel():
    before = ef.cache_stats().compiled
    for i in range(2, 12):
        for j in range(2, 12):
            operands = [np.random.default_rng(i).random(shape) for shape in ((200, i, j), (200, j))]
            assert_matches(ef.einsum("xyz,xz->xy", *operands), "xyz,xz->xy", operands)
    assert ef.cache_stats().compiled - before <= 14


@pytest.mark.parametrize("columns", [150, 290, 531, 700])
def test_a_loop_of_one_block_keeps_no_packing_from_being_hoisted(columns):
    operands = np.ones((903, 1540), np.float32), np.ones((903, columns), np.float32)
    text = ef.compile("se,sm->em", *operands, target="avx2").explain()
    loops = re.findall(r"for [em] to (\d+).* in blocks of (\d+)", text)
    is_split = [int(block) < int(extent) for extent, block in loops]
    assert any(is_split)
    assert is_split == sorted(is_split)
