"""Gradients and transformations in torch and JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from jax.test_util import check_grads
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import einfuse as ef
from einfuse import dtypes
from einfuse.frameworks.torch import graph as torch_graph
from einfuse.program.graph import Input
from einfuse.program.serial import to_text
from tests.strategies import contractions
from tests.support import run_python, site_for, slow

pytestmark = pytest.mark.usefixtures("traced")
small = contractions(types=["float64", "float64", "complex128"], layouts=("C",), largest=60)
few = settings(max_examples=settings().max_examples // 3)


def leaves(case):
    return [torch.tensor(array, requires_grad=True) for array in case.operands()]


def draw(*shape, dtype=torch.float64):
    return torch.randn(
        shape, dtype=dtype, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()


@few
@given(small)
def test_gradcheck_and_gradgradcheck(case):
    function = partial(ef.einsum, case.subscripts)
    assert gradcheck(function, leaves(case), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves(case), check_fwd_over_rev=True, fast_mode=True)


@few
@given(small)
def test_opcheck(case):
    inputs = tuple(
        Input(dtypes.BY_NAME[name], len(shape))
        for name, shape in zip(case.types, case.shapes, strict=True)
    )
    program = site_for(case.subscripts, len(inputs)).program(dtypes.NUMPY, inputs)
    outcomes = torch.library.opcheck(torch_graph.operator, (to_text(program), leaves(case)))
    assert set(outcomes.values()) == {"SUCCESS"}


@few
@given(small)
@slow
def test_check_grads_to_second_order(case):
    with jax.enable_x64():
        check_grads(
            partial(ef.einsum, case.subscripts), list(map(jnp.asarray, case.operands())), order=2
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "function",
    [
        *(ef.exp, ef.sin, ef.cos, ef.tanh, ef.sigmoid, ef.abs, ef.conj, ef.inv, ef.det),
        lambda x: ef.log(x + 9) / ef.sqrt(x + 9),
        ef.fuse(lambda x: (x + 9) ** x / x.mT),
        lambda x: ef.einsum("nii,nij,nij->j", x, x, x),
        lambda x: ef.mean(ef.where(ef.abs(x) > 1, x, 2), axis=1),
    ],
)
def test_each_operation_to_second_order(function, dtype):
    x = draw(2, 3, 3, dtype=dtype)
    assert gradcheck(function, [x], fast_mode=True)
    assert gradgradcheck(function, [x], fast_mode=True)


def test_diagonals_broadcasts_and_ties():
    square, tall, row = draw(3, 3), draw(4, 2), draw(1, 3)
    (
        ef.einsum("ii->", square)
        + ef.einsum("ii->", tall[:2])
        + ef.einsum("ij,ij->", row, torch.ones(5, 3))
    ).backward()
    assert_close([square.grad, tall.grad], [torch.eye(3).double(), torch.eye(4, 2).double()])
    assert row.grad.tolist() == [[5, 5, 5]]
    tied = torch.tensor([1.0, 3.0, 3.0], requires_grad=True)
    (ef.max(tied) + ef.sum(ef.maximum(tied, 1))).backward()
    assert tied.grad.tolist() == [0.5, 1.5, 1.5]


def test_each_framework_keeps_its_own_complex_convention():
    z = torch.tensor(1 + 2j, requires_grad=True)
    (ef.abs(z) ** 2).backward()
    assert_close(z.grad, torch.tensor(2 + 4j))
    np.testing.assert_allclose(jax.grad(lambda z: ef.abs(z) ** 2)(1 + 2j), 2 - 4j, rtol=1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.hessian,
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        lambda f: torch.vmap(torch.func.grad(lambda row: f(row[:, None] * row).sum()), in_dims=1),
        torch.func.functionalize,
    ],
)
def test_torch_func(transform):
    ours, theirs = (
        transform(lambda x: module.einsum("ij,jk,kk->i", x, x, x)) for module in (ef, torch)
    )
    assert_close(ours(draw(3, 3)), theirs(draw(3, 3)))


def test_modes_and_subclasses():
    class Marked(torch.Tensor):
        pass

    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.inference_mode():
        assert not ef.einsum("ij,jk", weight, weight).requires_grad
    ef.einsum("ij,jk", weight.detach(), weight.detach())
    with torch.autocast("cpu"):
        assert ef.einsum("ij,jk", weight.detach(), weight.detach()).dtype == torch.bfloat16
        result = ef.einsum("ij,jk,->", weight, weight.as_subclass(Marked), 0.5)
    result.backward()
    assert_close(weight.grad, torch.full((2, 2), 2.0))


def test_a_numpy_operand_changed_before_backward_does_not_change_the_gradient():
    x, scale = draw(2), np.array([2.0, 3.0])
    result = ef.einsum("i,i", x, scale)
    scale[:] = 0
    result.backward()
    assert x.grad.tolist() == [2, 3]


def test_what_torch_refuses_is_refused():
    x, saved, out = draw(2), torch.ones(2, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
    with pytest.raises(ef.GradientError, match="out="):
        ef.einsum("i->i", x, out=out)
    with pytest.raises(ef.GradientError, match="out="):
        ef.einsum("i->i", out, out=x)
    assert not out.any()
    result = ef.einsum("i,i", x, saved)
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


COMPILED = """
import torch
coefficients = ef.sparse([[1.0, 0, 0], [0, 0, 2]])
@ef.fuse
def spread(x, rows):
    return ef.scatter_add(ef.gather(x, rows) * 2, rows, size=x.shape[0])
def model(x, weight, rows):
    hidden = ef.tanh(ef.einsum("ni,ij,kj,->nk", x.sin(), weight, coefficients, 0.5))
    return ef.mean(spread(hidden, rows), axis=1).cos()
compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)
weight = torch.randn(3, 3, requires_grad=True)
for count in (5, 90, 33):
    arguments = torch.randn(count, 3), weight, torch.arange(count) // 2
    results = compiled(*arguments), model(*arguments)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), weight) for result in results))
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_torch_compile_as_a_processs_first_use(backend, tmp_path):
    code = COMPILED.replace("BACKEND", repr(backend))
    assert run_python(code, 300, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) == "1"


def test_jit_and_vmap_call_the_kernel_with_no_python():
    def function(module, x, y):
        return module.einsum("ij,jk,->ik", x, y, 0.5)

    x, y = jnp.arange(24.0).reshape(2, 4, 3), jnp.ones((3, 2))
    ours, theirs = (jax.jit(jax.vmap(partial(function, module), (1, None))) for module in (ef, jnp))
    np.testing.assert_allclose(ours(x, y), theirs(x, y))
    text = ours.lower(x, y).as_text()
    assert "einfuse_run" in text
    assert "callback" not in text


def test_jax_never_narrows_and_honours_weak_types():
    with pytest.raises(ef.DTypeError, match="jax_enable_x64"):
        ef.einsum("i->", jnp.ones(2, int), dtype="int64")
    assert ef.einsum("i->", jnp.full(4, 2**30), out=np.zeros((), np.int64)) == 2**32
    assert ef.einsum("i,", jnp.ones(2, jnp.bfloat16), jnp.asarray(2.0)).dtype == jnp.bfloat16


def test_a_bad_index_under_jit_raises():
    with pytest.raises(jax.errors.JaxRuntimeError, match="index is out of range"):
        jax.jit(ef.gather)(jnp.ones(3), jnp.array([3])).block_until_ready()


def test_jax_on_several_devices():
    code = """
    import jax, jax.numpy as jnp
    x, mesh = jnp.arange(4.0), jax.sharding.Mesh(jax.devices(), ("a",))
    product = lambda x, w: ef.einsum("i,i->i", x, w)
    spread = jax.shard_map(product, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    second = jax.device_put(x, jax.devices()[1])
    print(jax.jit(jax.grad(lambda w: spread(x, w).sum()))(jnp.ones(2)))
    print(ef.exp(second).devices() == second.devices(), (ef.sum(x) + second)[0])
    """
    printed = run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed.splitlines() == ["[2. 4.]", "True 6.0"]


def test_a_jax_executable_from_another_process(tmp_path):
    start = f"""
    import jax, pickle
    from jax.experimental.serialize_executable import deserialize_and_load, serialize
    x, path = jax.numpy.ones(4), {str(tmp_path / "executable")!r}
    """
    run_python(
        start + "pickle.dump(serialize(jax.jit(ef.sum).lower(x).compile()), open(path, 'wb'))"
    )
    code = """
    jax.jit(ef.exp)(x)
    loaded = deserialize_and_load(*pickle.load(open(path, "rb")))
    try:
        float(loaded(x))
    except jax.errors.JaxRuntimeError as error:
        print("another process" in str(error))
    jax.jit(ef.sum).lower(x)
    print(loaded(x))
    """
    assert run_python(start + code).split() == ["True", "4.0"]


def test_an_eager_jax_call_that_has_become_a_habit():
    x = jax.numpy.arange(3.0)
    assert {float(ef.sum(x)) for _ in range(400)} == {3}
    assert jax.jit(lambda y: y * ef.sum(x))(2.0) == 6
    x.delete()
    with pytest.raises(ef.OperandError, match="deleted"):
        ef.sum(x)
