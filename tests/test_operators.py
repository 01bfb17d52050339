"""Gather and scatter, sparse constants, small inverses, and Acrotensor's notation."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import einfuse as ef
from tests.support import numpy_type, threads

pytestmark = pytest.mark.usefixtures("traced")


def draw(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape)


@pytest.mark.parametrize("kind", ["int32", "int64", "uint8"])
@pytest.mark.parametrize(
    ("rows", "shape"),
    [((), (300, 3)), ((3,), (9,)), ((2, 21), (5, 1, 7)), ((4,), ()), ((4,), (0,))],
)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int16", "bfloat16"])
def test_gather_and_scatter(rows, shape, kind, dtype):
    source = (draw(40, *rows) * 2).round().astype(numpy_type(dtype))[::-2]
    indices = np.asarray(np.random.default_rng(0).integers(20, size=shape), kind).T
    gathered = ef.gather(source, indices)
    assert_array_equal(gathered, source[indices], strict=True)
    totals = np.zeros(source.shape, complex)
    np.add.at(totals, indices, np.asarray(gathered, complex))
    assert_array_equal(np.asarray(ef.scatter_add(gathered, indices, 20), complex), totals)


@pytest.mark.parametrize("kind", [np.int32, np.int64])
@pytest.mark.parametrize("bad", [-1, 50, 2**31 - 1])
def test_indices_are_checked_on_every_call_and_nothing_is_written(bad, kind):
    @ef.fuse
    def update(total, source, indices):
        total += ef.scatter_add(ef.gather(source, indices), indices, size=50)

    total, indices = np.zeros(50), np.zeros(100_000, kind)
    calls = [
        (ef.gather, total, indices),
        (ef.scatter_add, indices, indices, 50),
        (update, total, np.ones(50), indices),
    ]
    for function, *arguments in calls:
        indices[77_777] = 0
        function(*arguments)
        indices[77_777], total[:] = bad, 0
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 50"):
            function(*arguments)
        assert not total.any()


def test_a_threaded_scatter_gives_the_same_bits():
    values, indices = (
        draw(400_000).astype(np.float32),
        np.random.default_rng(0).integers(100, size=400_000),
    )
    with threads(3):
        assert "partial sums" in ef.fuse(ef.scatter_add).explain(values, indices, 100)
        results = {ef.scatter_add(values, indices, 100).tobytes() for _ in range(30)}
    assert len(results) == 1


@pytest.mark.parametrize(
    ("action", "builtin", "message"),
    [
        (lambda: ef.gather(draw(3), [0.0]), TypeError, "must be integers"),
        (lambda: ef.gather(draw(3), [True]), TypeError, "must be integers"),
        (lambda: ef.gather(draw(0, 2), [0]), IndexError, "size 0"),
        (lambda: ef.gather(draw(1), [1]), IndexError, "size 1"),
        (lambda: ef.scatter_add(draw(2), [0, 0], 0), IndexError, "size 0"),
        (
            lambda: ef.scatter_add(draw(3), [0, 0], 1),
            ValueError,
            "must start with the indices' shape",
        ),
        (lambda: ef.scatter_add(draw(2), [0, 0], -1), ValueError, "negative"),
        (lambda: ef.inv(draw(2, 3)), ValueError, "3 by 3"),
        (lambda: ef.det(draw(3)), ValueError, "two axes"),
        (lambda: ef.inv(draw(300, 300)), ValueError, "from 1 to 256"),
        (lambda: ef.sparse(torch.ones(2, requires_grad=True)), RuntimeError, "no gradient"),
    ],
)
def test_mistakes(action, builtin, message):
    with pytest.raises(builtin, match=message) as raised:
        action()
    assert isinstance(raised.value, ef.EinfuseError)


def coefficients(*shape, density=0.2):
    return draw(*shape) * (np.random.default_rng(1).random(shape) < density)


@pytest.mark.parametrize(
    ("subscripts", "shape", "others"),
    [
        ("ijk,zui,zj->zuk", (3, 5, 7), [(50, 16, 3), (50, 5)]),
        ("pijk,up,zui,zuj->zuk", (11, 9, 9, 9), [(8, 11), (30, 8, 9), (30, 8, 9)]),
        ("wxik,ekc,be,bci,bcx,bcw->bc", (9, 9, 9, 7), [(3, 7, 8), (6, 3), *[(6, 8, 9)] * 3]),
        ("iij,njm->mi", (6, 6, 5), [(40, 5, 3)]),
        ("ij,j->ji", (1, 6), [(6,)]),
        ("ij->i", (4, 6), []),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_sparse_constants(subscripts, shape, others, dtype):
    dense, arrays = coefficients(*shape), [draw(*other).astype(dtype) for other in others]
    result = ef.einsum(subscripts, ef.sparse(dense), *arrays)
    assert result.dtype == (dtype if arrays else np.float64)
    assert_allclose(
        result,
        np.einsum(subscripts, dense, *arrays, optimize=True),
        atol=2e-3 if dtype == np.float32 else 1e-10,
    )


def test_a_sparse_constant_is_a_copy_and_its_zeros_are_structural():
    dense = np.array([[2.0, 0], [0, 0]])
    constant = pickle.loads(pickle.dumps(ef.sparse(dense)))
    dense[:] = 1
    assert ef.einsum("ij,j->i", constant, torch.tensor([3, torch.inf])).tolist() == [6, 0]
    assert "1 non-zeros" in ef.compile("ij,nj->ni", constant, draw(9, 2)).explain()


def test_the_code_for_a_sparse_constant_is_bounded():
    def instructions(density):
        constant = ef.sparse(coefficients(16, 16, 16, 8, density=density))
        return ef.compile("ijkl,ni,nj,nk->nl", constant, *[draw(999, 16)] * 3).source().count("\n")

    assert instructions(0.3) < 1.5 * instructions(0.03) < 10_000


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 12])
def test_inverses_and_determinants(size, dtype):
    matrices = np.linalg.qr(
        draw(37, size, size) + (1j * draw(37, size, size).mT if dtype == np.complex128 else 0)
    )[0]
    matrices = (matrices * np.linspace(1, 3, size)).astype(dtype)
    inverse, determinant = ef.inv_det(matrices)
    tolerance = 100 * np.finfo(dtype).eps
    assert_allclose(inverse, np.linalg.inv(matrices), atol=tolerance, strict=True)
    assert_allclose(determinant, np.linalg.det(matrices), rtol=tolerance, strict=True)
    assert_allclose(ef.inv(matrices[5]), inverse[5], atol=tolerance)


@pytest.mark.parametrize("size", [3, 6])
def test_badly_scaled_matrices(size):
    plain = draw(50, size, size) + 4 * np.eye(size)[::-1]
    plain[:, 0, 0] = 1e-17
    rows = 10.0 ** np.linspace(150, -150, size)[:, None]
    assert_allclose(ef.inv(plain * rows) * rows.T, np.linalg.inv(plain), atol=1e-11)
    assert_allclose(ef.inv(plain * 1e-200) * 1e-200, np.linalg.inv(plain), atol=1e-11)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_singular_matrix_spoils_only_its_own_slot(size):
    matrices = np.tile(2 * np.eye(size), (9, 1, 1))
    matrices[2], matrices[5] = 0, 1
    inverse, determinant = ef.inv_det(matrices)
    assert_array_equal(np.isfinite(inverse).all(axis=(1, 2)), ~np.isin(range(9), [2, 5]))
    assert_array_equal(determinant, np.where(np.isin(range(9), [2, 5]), 0, 2**size))


A, V = draw(3, 3), draw(3)


@pytest.mark.parametrize(
    ("statement", "start", "inputs", "expected"),
    [
        ("A_i=B_iC_i", V, (V, V), V * V),
        (" S_i1_0 += Jinv_i1_k \n B2_k_0 ", A, (A, A), A + A @ A),
        ("S_i -= A_i_j B_j", V, (A, V), V - A @ V),
        ("A_i = B_j_j", V, (A,), np.full(3, A.trace())),
        ("A_i_i = B_i", A, (V,), np.diag(V)),
        ("A_i_i += B_i", A, (V,), A + np.diag(V)),
        ("A_ij = S B_ij", V, (2.5, V), 2.5 * V),
        ("S = A_i A_i", np.array(9.0), (V, V), V @ V),
    ],
)
def test_statements(statement, start, inputs, expected):
    for run in (ef.contract, ef.fuse(ef.contract)):
        output = start.copy()
        assert run(statement, output, *inputs) is output
        assert_allclose(output, expected)


def test_an_output_that_is_also_an_input_is_read_first():
    for operator, expected in (("=", A @ A), ("+=", A + A @ A)):
        matrix = A.copy()
        ef.contract(f"A_i_k {operator} A_i_j A_j_k", matrix, matrix, matrix)
        assert_allclose(matrix, expected)


def test_a_statement_keeps_torchs_gradient():
    weight, total = torch.tensor(V, requires_grad=True), torch.ones(3, dtype=torch.float64)
    for _ in range(2):
        ef.contract("S_i += S_i W_i", total, total, weight)
    total.sum().backward()
    assert_allclose(weight.grad, 2 * (1 + V))


@pytest.mark.parametrize(
    ("statement", "shape", "message"),
    [
        ("A_i = b_i", 3, "capital letter at column 7, but found 'b'"),
        ("A_i *= B_i", 3, "'-=' at column 5"),
        ("A_i = B_I", 3, "an index.* at column 9"),
        ("A_i =", 3, "column 6, but found the end"),
        ("A_i = B_i C_i", 3, "3 tensors, but 2 were given"),
        ("A_i_j = B_i", 3, "A is written with 2 indices, but has 1"),
        ("A_i = B_i", 4, "'i' is 3 in operand 0 .* but 4 in the output"),
        ("A_i = B_i", 1, "'i' is 3 in operand 0 .* but 1 in the output"),
    ],
)
def test_bad_statements(statement, shape, message):
    output = np.ones(shape)
    with pytest.raises(ValueError, match=message):
        ef.contract(statement, output, V)
    assert (output == 1).all()
