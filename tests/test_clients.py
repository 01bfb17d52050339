"""Other libraries, with einfuse dropped in."""

import cotengra
import numpy as np
import opt_einsum
import pytest
import threadpoolctl
import torch

import einfuse as ef
from tests.support import assert_matches, run_python

RING = "abc,cde,efg,gha,bd->fh"
OPERANDS = [np.random.default_rng(0).random([4] * len(term)) for term in RING[:-4].split(",")]


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, ef.asarray])
@pytest.mark.parametrize("contract", [opt_einsum.contract, cotengra.einsum])
def test_as_a_backend(contract, kind):
    operands = list(map(kind, OPERANDS))
    result = contract(RING, *operands, backend="einfuse")
    assert type(result) is type(operands[0])
    assert_matches(result, RING, OPERANDS)


def test_a_sliced_tree_and_an_expression():
    shapes = [x.shape for x in OPERANDS]
    tree = cotengra.einsum_tree(RING, *shapes).slice(target_slices=4)
    assert_matches(tree.contract(OPERANDS, backend="einfuse"), RING, OPERANDS)
    expression = opt_einsum.contract_expression(RING, *shapes)
    assert_matches(expression(*OPERANDS, backend="einfuse"), RING, OPERANDS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "branch-2",
        lambda: "random-greedy",
        opt_einsum.DynamicProgramming,
        lambda: opt_einsum.contract_path(RING, *OPERANDS)[0],
        lambda: cotengra.HyperOptimizer("greedy", max_repeats=2, parallel=False, optlib="random"),
        lambda: cotengra.RandomGreedyOptimizer(max_repeats=2, parallel=False),
        lambda: cotengra.einsum_tree(RING, *[x.shape for x in OPERANDS]),
    ],
)
def test_their_optimisers(make):
    assert_matches(ef.einsum(RING, *OPERANDS, optimize=make()), RING, OPERANDS)


def test_an_optimiser_is_asked_once_and_followed():
    asked = []

    def backwards(inputs, output, sizes, memory_limit=None):
        asked.append(sorted(sizes.values()))
        return [(1, 2), (0, 1)]

    operands = np.ones(50), np.ones((50, 60)), np.ones((60, 70))
    kernels = [ef.compile("i,ij,jk->k", *operands, optimize=way) for way in (backwards, True)]
    assert ef.einsum("i,ij,jk->k", *operands, optimize=backwards)[0] == 3000
    assert asked == [[50, 60, 70]]
    assert [("j k, i j -> " in k.explain() or "i j, j k -> " in k.explain()) for k in kernels] == [
        True,
        False,
    ]
    with pytest.raises(ValueError, match="optimize must be"):
        ef.einsum("i,ij,jk->k", *operands, optimize="fastest")


class Unhashable(list):
    def __call__(self, inputs, output, sizes):
        return [(0, 1)] * (len(inputs) - 1)


def test_an_optimiser_inside_a_fused_function():
    ring = ef.fuse(lambda *operands: ef.einsum(RING, *operands, optimize=Unhashable()))
    assert_matches(ring(*OPERANDS), RING, OPERANDS)


def test_mistaken_optimisers():
    with pytest.raises(ef.ArgumentError, match="an instance"):
        ef.einsum(RING, *OPERANDS, optimize=opt_einsum.RandomGreedy)
    with pytest.raises(ef.PathError, match="gave None"):
        ef.einsum(RING, *OPERANDS, optimize=lambda *_: None)


def test_numpys_einsum_reaches_our_kernels():
    tensor = ef.asarray(OPERANDS[0])
    assert isinstance(np.einsum("abc,abd->cd", tensor, OPERANDS[1], optimize=True), ef.Tensor)


def test_memory_maps_are_used_in_place(tmp_path):
    np.save(tmp_path / "in.npy", np.asfortranarray(OPERANDS[0]))
    source = np.load(tmp_path / "in.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", float, (4, 4))
    assert ef.asarray(source, copy=False).data_ptr() == source.ctypes.data
    assert ef.einsum("abc,abd->cd", source, source, out=out) is out
    out.flush()
    assert_matches(np.load(tmp_path / "out.npy"), "abc,abd->cd", [source, source])


def test_threadpoolctl_limits_our_threads():
    before, a = ef.get_num_threads(), np.ones((300, 300))
    with threadpoolctl.threadpool_limits(1):
        assert "up to 1 threads" in ef.compile("ij,jk", a, a).explain()
    ours = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "einfuse"]
    assert [pool["num_threads"] for pool in ours] == [before]


def test_pyscf_gives_the_same_energy_and_compiles_little(tmp_path):
    code = """
    from benchmarks.programs import coupled_cluster
    from einfuse.execute import warmup
    warmup.RUSH_GAP_SECONDS = 1000
    ours, theirs = (coupled_cluster("6-31g", 50, name, on_disk=True)[0] for name in ("einfuse", "numpy"))
    print(abs(ours - theirs) < 1e-9, round(ours, 2), ef.cache_stats().compiled < 10)
    """
    assert run_python(code, EINFUSE_CACHE_DIR=str(tmp_path)) == "True -0.14 True"
