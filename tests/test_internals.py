"""Other libraries' private names are there and behave as we assume, and we cope when they are not."""

import ast
import ctypes
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
import threadpoolctl
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import einfuse as ef
from einfuse.frameworks.jax import internals as of_jax
from einfuse.frameworks.jax import xla
from einfuse.frameworks.torch import internals as of_torch
from einfuse.runtime.internals import Library, llvmlite
from einfuse.runtime.internals import numpy as of_numpy
from tests.support import run_python

SOURCE = Path(ef.__file__).parent
HOMES = {*SOURCE.glob("runtime/internals/[a-z]*.py"), *SOURCE.glob("frameworks/*/internals.py")}
LISTED = {module.LIBRARY.name: module.LIBRARY.found for module in (of_jax, of_numpy, of_torch)}


@pytest.mark.parametrize("module", LISTED)
def test_every_listed_name_exists(module):
    assert LISTED[module]
    assert [path for path, found in LISTED[module].items() if not found] == []


def test_no_private_name_is_used_anywhere_else():
    private = re.compile(r"(torch|jax|jaxlib|jnp|llvm|llvmlite|np|numpy|forward_ad)(\.\w+)*\._[^_]")
    unstable = re.compile(r"jax\.(core|extend|interpreters)\b")
    found = []
    for path in set(SOURCE.rglob("*.py")) - HOMES:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            found += [(path.name, n) for n in names if private.match(n) or unstable.match(n)]
    assert found == []


@pytest.mark.parametrize("path", ["numpy:_absent", "numpy._absent:name", "numpy:ndarray._absent"])
def test_a_missing_name_gives_its_stand_in_or_a_clear_error(path):
    library = Library("numpy")
    assert [library.find(path, otherwise) for otherwise in (len, "")] == [len, ""]
    message = re.escape(f"{path.replace(':', '.')}, which numpy {np.__version__} does not have")
    for use in (library.find(path), lambda: library.require(path)):
        with pytest.raises(ef.CompatibilityError, match=message):
            use()


def inside(context):
    def run(ask):
        with context():
            ask()

    return run


def within(transform):
    def run(ask):
        def function(x):
            ask()
            return x + 1

        transform(function, torch.ones(2))

    return run


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("question", "mode"),
    [
        ("are_transforms_active", within(lambda f, x: torch.vmap(f)(x))),
        ("count_dispatch_modes", inside(lambda: FlopCounterMode(display=False))),
        ("is_tracing", within(lambda f, x: torch.jit._trace.trace(f, x, check_trace=False))),
        ("is_autocasting", inside(lambda: torch.autocast("cpu"))),
        ("is_in_forward_mode", inside(forward_ad.dual_level)),
    ],
)
def test_torch_says_what_mode_it_is_in(question, mode):
    ask, answers = getattr(of_torch, question), []
    mode(lambda: answers.append(ask()))
    assert [*answers, ask()] == [True, False]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchs_forward_mode_can_be_turned_off_and_on():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with of_torch.forward_mode_enabled(False):
            off = x * 2
            with of_torch.forward_mode_enabled(True):
                on = x * 2
        assert [forward_ad.unpack_dual(y).tangent for y in (off, on)] == [None, 2]


def test_torchs_versions_lazy_zeros_and_extension():
    x = torch.zeros(3)
    before = of_torch.version_of(x)
    x.detach()[1:].add_(1)
    assert of_torch.version_of(x) == before + 1
    assert [of_torch.is_lazy_zero(t) for t in (x, torch._efficientzerotensor(3))] == [False, True]
    assert hasattr(ctypes.CDLL(of_torch.EXTENSION_FILE), "GOMP_parallel")


def test_jaxs_arrays_and_tracers_can_be_told_apart():
    x, seen = jnp.ones((2, 3)), []
    jax.jit(seen.append)(x)
    assert [type(y) is of_jax.ConcreteArray for y in (x, *seen)] == [True, False]
    assert [isinstance(y, of_jax.Tracer) for y in (x, *seen)] == [False, True]
    assert isinstance(of_jax.type_of(x), of_jax.ShapedArray)
    assert of_jax.type_of(x) == jax.typeof(x)
    alike, unlike = [x, x + 1], [x.T, x.astype(int), jnp.asarray(1.0), jnp.ones(())]
    assert len(set(map(of_jax.type_of, alike + unlike))) == 1 + len(unlike)


def test_jax_follows_the_rules_that_we_register():
    """This takes lowering, batching, a tangent that is a symbolic zero, and transposition."""
    a, xs = jnp.arange(6.0).reshape(2, 3), jnp.arange(12.0).reshape(4, 3)
    found = jax.jit(jax.vmap(jax.grad(lambda x: ef.einsum("ij,j,j->", a, x, x))))(xs)
    np.testing.assert_array_equal(found, 2 * a.sum(0) * xs)


def test_numpys_table_and_llvmlites_library():
    assert type(of_numpy.C_API).__name__ == "PyCapsule"
    ef.einsum("i,i", np.ones(2), np.ones(2))
    (pool,) = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "einfuse"]
    assert Path(pool["filepath"]).name.startswith(llvmlite.LIBRARY_PREFIX)


def without(*paths):
    """Code that hides names from einfuse. The libraries themselves still need them."""
    return f"""
    import operator, einfuse.runtime.internals
    hidden = {[path.partition(":")[2] for path in paths]}
    einfuse.runtime.internals.attrgetter = lambda name: operator.attrgetter(name + "_" * (name in hidden))
    def refused(call):
        try:
            call()
        except ef.CompatibilityError as error:
            return str(error)
    """.rstrip(" ")


def test_torch_works_without_its_private_names():
    optional = [path for path in LISTED["torch"] if "exchange_api" not in path]
    code = """
    import torch
    from torch.autograd import forward_ad
    from einfuse.frameworks.torch import internals
    assert sum(internals.LIBRARY.found.values()) == 1
    torch.set_num_threads(ef.get_num_threads())
    a = torch.arange(4.0).reshape(2, 2)
    square = lambda x: ef.einsum("ij,jk->ik", x, x)
    for _ in range(2):
        assert square(a).equal(a @ a)
        assert ef.einsum("ij,jk->ik", a, a, out=torch.empty(2, 2)).equal(a @ a)
    assert not square(torch._efficientzerotensor(2, 2)).any()
    assert torch.vmap(square)(a[None]).equal((a @ a)[None])
    x = a.clone().requires_grad_()
    assert torch.autograd.grad(square(x).sum(), x)[0].equal(torch.autograd.grad((x @ x).sum(), x)[0])
    with torch.autocast("cpu"):
        assert square(a).dtype == torch.bfloat16
    with forward_ad.dual_level():
        assert "_set_fwd_grad_enabled" in refused(lambda: square(forward_ad.make_dual(a, a)))
    assert "torch._C." in refused(lambda: ef.einsum("ij,jk", a, ef.ones((2, 2))))
    assert "_version" in refused(lambda: (ef.variable(np.ones(2)) * ef.asarray(a)).sum().backward())
    """
    run_python(without(*optional) + code)


def test_jax_works_without_its_array_class_and_refuses_without_its_rules():
    code = """
    import jax.numpy as jnp
    x = jnp.arange(3.0)
    assert "primitive_jvps" in refused(lambda: ef.einsum("i,i", x, x))
    hidden.remove("primitive_jvps")
    assert [ef.einsum("i,i", x, x) for _ in range(3)] == [5] * 3
    """
    run_python(without("jax._src.array:ArrayImpl", "jax.interpreters.ad:primitive_jvps") + code)


def test_our_offsets_agree_with_xlas_header(tmp_path):
    words = {
        "CallFrame, extension_start": xla._EXTENSION,
        "CallFrame, api": xla._API,
        "CallFrame, ctx": xla._CONTEXT,
        "CallFrame, args.size": xla._ARGUMENTS + xla._LIST_SIZE,
        "CallFrame, args.args": xla._ARGUMENTS + xla._LIST_ITEMS,
        "CallFrame, rets.size": xla._RESULTS + xla._LIST_SIZE,
        "CallFrame, rets.rets": xla._RESULTS + xla._LIST_ITEMS,
        "CallFrame, attrs.attrs": xla._ATTRIBUTES + xla._ATTRIBUTE_ITEMS,
        "Buffer, data": xla._BUFFER_DATA,
        "Scalar, value": xla._SCALAR_VALUE,
        "Metadata_Extension, extension_base.type": xla._EXTENSION_TYPE,
        "Metadata_Extension, metadata": xla._EXTENSION_METADATA,
        "Metadata, api_version": xla._METADATA_VERSION,
        "Metadata, traits": xla._METADATA_TRAITS,
        "Api_Version, extension_start": xla._EXTENSION,
        "Api_Version, major_version": xla._VERSION_NUMBERS,
        "Api_Version, minor_version": xla._VERSION_NUMBERS + 0.5,
        "Api, XLA_FFI_Error_Create": xla._API_ERROR_CREATE,
        "Api, XLA_FFI_Stream_Get": xla._API_STREAM_GET,
        # These requests are written word by word, in this order.
        "Error_Create_Args, message": 2,
        "Error_Create_Args, errc": 3,
        "Stream_Get_Args, ctx": 2,
        "Stream_Get_Args, stream": 3,
    }
    ours = {f"offsetof(XLA_FFI_{member})": 8 * word for member, word in words.items()} | {
        "sizeof(XLA_FFI_Api_Version)": 24,
        "sizeof(XLA_FFI_Error_Create_Args)": 32,
        "sizeof(XLA_FFI_Stream_Get_Args)": 32,
        "XLA_FFI_Extension_Metadata": xla._METADATA_EXTENSION,
        "XLA_FFI_Error_Code_OUT_OF_RANGE": xla._OUT_OF_RANGE,
        "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": xla._OUT_OF_MEMORY,
        "XLA_FFI_Error_Code_INTERNAL": xla._INTERNAL,
        "XLA_FFI_Error_Code_FAILED_PRECONDITION": xla._NOT_PREPARED,
        "XLA_FFI_API_MAJOR": xla._API_VERSION[0],
        f"XLA_FFI_API_MINOR >= {xla._API_VERSION[1]}": 1,
    }
    checks = [f'_Static_assert(({name}) == {value:.0f}, "{name}");' for name, value in ours.items()]
    source = tmp_path / "offsets.c"
    source.write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *checks, ""]))
    command = ["cc", "-fsyntax-only", "-I", Path(jaxlib.__file__).parent / "include", source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
