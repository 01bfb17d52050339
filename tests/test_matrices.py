"""The libraries' linear algebra on batches of small matrices, against the plain function."""

import array_api_strict
import numpy as np
import pytest
import torch

import einfuse as ef

LIBRARIES = {"numpy": (np, np.asarray), "torch": (torch, torch.from_numpy)}
CALLS = {
    "inv": lambda xp, a, b: xp.linalg.inv(a),
    "det": lambda xp, a, b: xp.linalg.det(a),
    "slogdet": lambda xp, a, b: xp.linalg.slogdet(a),
    "solve": lambda xp, a, b: xp.linalg.solve(a, b),
    "cholesky": lambda xp, a, b: xp.linalg.cholesky(a),
    "upper_cholesky": lambda xp, a, b: xp.linalg.cholesky(a, upper=True),
    "eigvalsh": lambda xp, a, b: xp.linalg.eigvalsh(a),
    "upper_eigvalsh": lambda xp, a, b: xp.linalg.eigvalsh(a, "U"),
    "forward": lambda xp, a, b: xp.linalg.solve_triangular(a, b, upper=False),
    "backward": lambda xp, a, b: xp.linalg.solve_triangular(a, b, upper=True, unitriangular=True),
    "right": lambda xp, a, b: xp.linalg.solve_triangular(a, b.mT, upper=True, left=False),
}
TRIANGULAR = "forward", "backward", "right"
SINGULAR = [[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]


def normal(shape, dtype="float64"):
    real, imaginary = np.random.default_rng(len(shape)).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def dominant(batch, size, dtype="float64"):
    """Each triangle makes a positive definite matrix, and not the same one."""
    return (normal((*batch, size, size), dtype) + (4 + 2 * size) * np.eye(size)).astype(dtype)


def agree(function, *args, condition=1.0):
    found, expected = ef.fuse(function, strict=True)(*args), function(*args)
    assert type(found) is type(expected)
    pairs = [x if isinstance(x, tuple) else (x,) for x in (found, expected)]
    for ours, theirs in zip(*pairs, strict=True):
        assert type(ours) is type(theirs)
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        allowed = 64 * np.finfo(theirs.dtype).eps * condition * scale
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, strict=True)


@pytest.fixture
def no_doubt(monkeypatch):
    """The kernel's own results are used, and not the library's."""
    monkeypatch.delattr("einfuse.tracing.runner.Runner._ask_library")


@pytest.mark.usefixtures("no_doubt")
@pytest.mark.parametrize(
    ("library", "size", "dtype"),
    [
        ("numpy", 1, "float64"),
        ("numpy", 2, "complex64"),
        ("numpy", 5, "float32"),
        ("torch", 3, "float32"),
        ("torch", 6, "complex128"),
    ],
)
@pytest.mark.parametrize("name", CALLS)
def test_values(name, library, size, dtype):
    if (name in TRIANGULAR and library == "numpy") or ("eig" in name and "complex" in dtype):
        pytest.skip("not recorded")
    xp, convert = LIBRARIES[library]
    a = dominant((19,), size, dtype)
    if "cholesky" not in name and name not in TRIANGULAR:
        a = normal(a.shape, dtype)
    agree(
        lambda a, b: CALLS[name](xp, a, b),
        convert(a),
        convert(normal((19, size, 2), dtype)),
        condition=np.linalg.cond(a).max(),
    )


@pytest.mark.usefixtures("no_doubt")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("batch", "shape"),
    [((5,), (3,)), ((3,), (3, 3)), ((4, 1), (5, 3, 1)), ((), (7, 3, 2))],
)
def test_solve_broadcasts(library, batch, shape):
    xp, convert = LIBRARIES[library]
    agree(lambda a, b: xp.linalg.solve(a, b), convert(dominant(batch, 3)), convert(normal(shape)))


def test_integers_and_mixed_types():
    a = np.rint(dominant((9,), 2)).astype(np.int8)
    agree(lambda a, b: (np.linalg.solve(a, b), np.linalg.det(a)), a, normal((2,), "float32"))


def test_the_standard():
    def body(a):
        linalg = a.__array_namespace__().linalg
        return linalg.solve(linalg.cholesky(a), linalg.inv(a)), linalg.slogdet(a).logabsdet

    agree(body, array_api_strict.asarray(dominant((9,), 2)))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["inv", "solve", "cholesky"])
def test_a_refused_matrix_raises(library, name):
    xp, convert = LIBRARIES[library]
    a, b = dominant((21,), 3), convert(np.ones((21, 3, 2)))
    a[17] = SINGULAR
    a = convert(a)

    def unused(a, b):
        CALLS[name](xp, a + 0, b)
        b += 1

    def stored(a, b):
        b[...] = CALLS[name](xp, a, b)[..., :2]

    def caught(a, b):
        try:
            return CALLS[name](xp, a + 0, b)
        except xp.linalg.LinAlgError:
            return None

    for body in (lambda a, b: CALLS[name](xp, a, b) * 2, unused, stored):
        with pytest.raises(xp.linalg.LinAlgError):
            ef.fuse(body, strict=True)(a, b)
        assert (b == 1).all()
    assert ef.fuse(caught)(a, b) is None


def test_the_library_decides_what_is_nearly_singular():
    a = dominant((21,), 3)
    a[3] = np.add(SINGULAR, 1e-14 * np.eye(3))
    agree(lambda a: (np.linalg.inv(a * 2) * 2, *np.linalg.slogdet(a)), a, condition=0)
    a[3], a[4, 0, 0] = SINGULAR, np.nan
    with np.errstate(invalid="ignore"):
        agree(lambda a: np.linalg.slogdet(a), a, condition=0)


def test_a_long_loop_raises():
    def body(a):
        for _ in range(150):
            a = np.linalg.inv(a) * 2
        return a

    a = dominant((2000,), 2)
    np.testing.assert_allclose(ef.fuse(body)(a), body(a), atol=1e-10)
    a[5] = 1
    with pytest.raises(np.linalg.LinAlgError):
        ef.fuse(body)(a)


def test_a_gradient_passes_through_the_librarys_redoing():
    a = dominant((9,), 2)
    a[3] = [[1, 1], [1, 1 + 1e-13]]
    a = torch.from_numpy(a).requires_grad_()

    def body(a):
        return (torch.linalg.inv(a * 2) * 3).sum((1, 2))

    found, expected = (
        torch.autograd.grad(f(a).sum(), a) for f in (ef.fuse(body, strict=True), body)
    )
    torch.testing.assert_close(found, expected)


def test_vmap():
    def body(a):
        return torch.linalg.inv(a + 1) * torch.linalg.det(a)

    a = torch.from_numpy(dominant((9,), 2))
    torch.testing.assert_close(torch.vmap(ef.fuse(body))(a), torch.vmap(body)(a))


@pytest.mark.usefixtures("no_doubt")
@pytest.mark.parametrize("name", [name for name in CALLS if "eig" not in name])
def test_derivatives(name):
    dtype = "float64" if name in ("inv", "det", "cholesky", "forward") else "complex128"
    a = torch.from_numpy(dominant((5,), 2, dtype)).requires_grad_()
    b = torch.from_numpy(normal((2, 3), dtype)).requires_grad_()

    def body(a, b):
        result = CALLS[name](torch, a, b)
        return result[0] * result[1] if name == "slogdet" else result

    def derivatives(function):
        results, found = [function(a, b)], []
        for _ in range(2):
            loss = sum([(x.flatten().cumsum(0) + 1).abs().square().sum() for x in results])
            results = torch.autograd.grad(loss, (a, b), create_graph=True, materialize_grads=True)
            found += results
        return found

    torch.testing.assert_close(derivatives(ef.fuse(body, strict=True)), derivatives(body))


def test_an_inverse_and_a_determinant_share_their_work():
    def body(a):
        return np.linalg.det(a)[:, None, None] * np.linalg.inv(a)

    a = dominant((64,), 3)
    agree(body, a)
    assert ef.fuse(body).explain(a).count("Elimination") == 1


def test_all_compile_for_a_gpu():
    def body(a, b):
        x = torch.linalg.solve_triangular(torch.linalg.cholesky(a), b, upper=False)
        return torch.linalg.solve(a, x), torch.linalg.eigvalsh(a), torch.linalg.slogdet(a)[1]

    a, b = torch.from_numpy(dominant((64,), 3)), torch.ones(64, 3, 2, dtype=torch.float64)
    assert ".entry" in ef.compile(body, a, b, target="sm_90").source("ptx")
