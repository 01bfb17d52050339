"""Reductions stay accurate when long, and a call's bits depend on nothing that came before it."""

import json

import ml_dtypes
import numpy as np
import pytest

import einfuse as ef
from einfuse.execute.site import Site
from tests.support import random_values, run_python, threads

pytestmark = pytest.mark.usefixtures("traced")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def assert_rounded_once(result, exact):
    """A total in double precision is right to within its last rounding."""
    np.testing.assert_allclose(result, exact, rtol=np.finfo(result.dtype).eps, atol=0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("value", "shape"),
    [
        (np.float32(0.1), (3_000_000,)),
        (np.float32(0.1), (300_000, 5)),
        (np.complex64(0.1 - 0.7j), (300_000,)),
    ],
)
def test_a_long_scatter_does_not_drift(value, shape, count):
    """Equal terms, whose roundings do not cancel, and nearly all for one row."""
    indices = np.zeros(shape[0], np.int32)
    indices[::1000] = 2
    with threads(count):
        result = ef.scatter_add(np.full(shape, value), indices, 3)
    assert result.dtype == value.dtype
    assert_rounded_once(result.T, np.full(result.T.shape, np.bincount(indices) * value.item()))


def test_nor_does_a_fused_one_or_the_gradient_of_a_gather():
    tenths, indices = np.full(1_000_000, 0.1, np.float32), np.zeros(1_000_000, np.int64)
    exact = len(tenths) * tenths[0].item()
    assert_rounded_once(ef.fuse(lambda x: ef.scatter_add(x * 2, indices, 1) / 2)(tenths), exact)
    table = ef.variable(np.ones(1, np.float32))
    (ef.gather(table, indices) * tenths).sum().backward()
    assert_rounded_once(table.grad.numpy(), exact)


def extremes_of_rows(reduction):
    """No public function reduces by `minimum`."""

    def formula(g, _):
        return [g.contract(x.dtype, [x], [(0, 1)], [0], reduction=reduction) for x in g.inputs]

    return Site(formula)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
@pytest.mark.parametrize("reduction", ["minimum", "maximum"])
def test_extremes_start_from_the_far_end_of_their_type(reduction, dtype):
    if dtype in FLOATS:
        largest = ml_dtypes.finfo(dtype).max
        edges = [-np.inf, -largest, -1, 1, largest, np.inf, np.nan]
    else:
        edges = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    edges, generator = np.array(edges, dtype), np.random.default_rng(0)
    # A row of each edge value, with one of each other in some place.
    rows = np.repeat(edges, len(edges))[:, None].repeat(131, axis=1)
    rows[range(len(rows)), generator.integers(131, size=len(rows))] = np.tile(edges, len(edges))
    rows = np.concat([rows, random_values(generator, (20, 131), dtype)])
    with np.errstate(invalid="ignore"):
        expected = getattr(np, reduction).reduce(rows, axis=1)
    for result in extremes_of_rows(reduction)((rows, np.asfortranarray(rows))):
        assert result.dtype == expected.dtype
        wide = float if dtype in FLOATS else dtype
        np.testing.assert_array_equal(result.astype(wide), expected.astype(wide))


PRELUDE = """
import hashlib, json

def operands(subscripts, dtype, sizes):
    generator, terms = np.random.default_rng(0), subscripts.split("->")[0].split(",")
    parts = [generator.uniform(-1, 1, [2, *map(sizes.get, term)]) for term in terms]
    return [(x + 1j * y if "complex" in dtype else x).astype(dtype) for x, y in parts]

def digest(subscripts, arrays):
    return hashlib.sha256(ef.einsum(subscripts, *arrays).tobytes()).hexdigest()
"""

SMALL_CALLS = [
    ("ij,jk->ik", "float32", {"i": 33, "j": 200, "k": 45}),
    ("ij,kj->ki", "float64", {"i": 20, "j": 301, "k": 17}),
    ("ij,jk->ki", "complex64", {"i": 19, "j": 150, "k": 23}),
    ("ji,j->i", "float32", {"i": 40, "j": 200}),
    ("bij,bj->bi", "complex128", {"b": 50, "i": 3, "j": 7}),
    ("i,i->", "float32", {"i": 61}),
    ("ij,ij->j", "float64", {"i": 300, "j": 20}),
    ("ij,jk,kl->il", "float32", {"i": 12, "j": 30, "k": 14, "l": 25}),
    ("i,j,k->ijk", "float64", {"i": 5, "j": 6, "k": 7}),
]


def test_a_call_keeps_its_bits_when_it_leaves_the_generic_kernel(tmp_path):
    code = f"""
from einfuse.execute import warmup
warmup.RUSH_CALLS, warmup.EXPECTED_CALLS, warmup.COMPILE_CYCLES = 0, 1, 4_000_000
found = []
for subscripts, dtype, sizes in {SMALL_CALLS}:
    arrays, before, digests = operands(subscripts, dtype, sizes), ef.cache_stats().compiled, []
    while ef.cache_stats().compiled == before and len(digests) < 100_000:
        digests.append(digest(subscripts, arrays))
    found.append([len(digests), len({{*digests, digest(subscripts, arrays)}})])
print(json.dumps(found))
"""
    found = run_python(PRELUDE + code, EINFUSE_CACHE_DIR=str(tmp_path), EINFUSE_GENERIC="1")
    for call, (calls_until_compiled, different) in zip(SMALL_CALLS, json.loads(found), strict=True):
        assert 1 < calls_until_compiled < 100_000, f"{call} did not run on both kernels"
        assert different == 1, call


CALLS = [
    ("i,i->", "float32", {"i": 400_000}, [{"i": 15_000}]),
    ("i,i->", "float64", {"i": 15_000}, [{"i": 400_000}, {"i": 14_999}]),
    ("ij,j->i", "float64", {"i": 8, "j": 200}, [{"j": 199}, {"j": 3}]),
    ("ij->i", "float32", {"i": 70, "j": 333}, [{"i": 71, "j": 350}, {"i": 2000}]),
    ("ij,jk->ik", "float32", {"i": 33, "j": 200, "k": 45}, [{"i": 600}, {"j": 7}]),
    ("ij,jk->ik", "float64", {"i": 300, "j": 700, "k": 250}, [{"i": 290, "j": 690}]),
    ("ni,nj->ij", "complex64", {"n": 50_000, "i": 3, "j": 4}, [{"n": 2000}]),
    ("ni,ij,nj->", "float32", {"n": 9000, "i": 20, "j": 20}, [{"n": 600}]),
]
"""A call, and how the sizes of the calls before it differ."""


def digests_in_a_new_process(cache, *, after_others=False, **environment):
    code = f"""
ef.set_num_threads(2)
found = []
for subscripts, dtype, sizes, changes in {CALLS}:
    for change in changes * {after_others}:
        digest(subscripts, operands(subscripts, dtype, sizes | change))
    found.append(digest(subscripts, operands(subscripts, dtype, sizes)))
print(json.dumps([found, ef.cache_stats()._asdict()]))
"""
    found, stats = json.loads(
        run_python(PRELUDE + code, EINFUSE_CACHE_DIR=str(cache), **environment)
    )
    return {str(call[:3]): digest for call, digest in zip(CALLS, found, strict=True)}, stats


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """With a cold cache, and every call compiled at once. Gives the digests, and that cache."""
    cache = tmp_path_factory.mktemp("first")
    digests, stats = digests_in_a_new_process(cache, EINFUSE_GENERIC="0")
    assert (stats["compiled"], stats["disk_hits"]) == (len(CALLS), 0)
    return digests, cache


def test_another_process_has_the_same_bits_with_a_warm_cache(first_run):
    expected, cache = first_run
    digests, stats = digests_in_a_new_process(cache, PYTHONHASHSEED="1")
    assert (stats["compiled"], stats["disk_hits"]) == (0, len(CALLS))
    assert digests == expected


def test_another_process_has_the_same_bits_with_a_cold_cache(first_run, tmp_path):
    assert digests_in_a_new_process(tmp_path, PYTHONHASHSEED="2")[0] == first_run[0]


def test_the_sizes_of_earlier_calls_do_not_count(first_run, tmp_path):
    digests, _ = digests_in_a_new_process(tmp_path, after_others=True, EINFUSE_GENERIC="0")
    assert digests == first_run[0]
    assert digests_in_a_new_process(tmp_path)[0] == first_run[0], "nor does what they cached"
