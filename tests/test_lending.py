"""Awkward memory reaches each consumer shared, copied or refused, and Arrow's is borrowed in place."""

import contextlib
import ctypes
import inspect
import io
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import einfuse as ef
from tests.support import run_python

LAYOUTS = ("dense", "shifted", "misaligned", "reversed", "repeated", "readonly", "gapped")


def awkward(layout, dtype="float32", shape=(4, 8)):
    """A misaligned one is off by half an element, which NumPy calls aligned if it is complex."""
    values = np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)
    raw, size = np.zeros(2 * values.nbytes + 128, np.uint8), values.itemsize
    start = -raw.ctypes.data % 64 + {"shifted": size, "misaligned": size // 2}.get(layout, 0)
    room = raw[start : start + 2 * values.nbytes].view(dtype)
    array = (room[::2] if layout == "gapped" else room[: values.size]).reshape(shape)
    array[...] = values
    array.flags.writeable = layout != "readonly"
    if layout == "repeated":
        return as_strided(array, shape, (0, *array.strides[1:]))
    return array[::-1] if layout == "reversed" else array


def lender(*description):
    array = awkward(*description)
    return array, ef.asarray(array, copy=False)


class Capsule:
    """Hands on a capsule, so that `__dlpack__` cannot tell who the consumer is."""

    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **_):
        return self.capsule

    def __dlpack_device__(self):
        return 1, 0


SHARERS = {
    "numpy()": ef.Tensor.numpy,
    "np.asarray": np.asarray,
    "__array__": ef.Tensor.__array__,
    "np.from_dlpack": np.from_dlpack,
    "capsule": lambda t: np.from_dlpack(Capsule(t.__dlpack__(max_version=(1, 0), copy=False))),
    "ef.from_dlpack": lambda t: ef.from_dlpack(t).numpy(),
    "memoryview()": lambda t: np.asarray(t.memoryview()),
    "__buffer__": lambda t: np.asarray(memoryview(t)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("consumer", SHARERS)
def test_numpy_dlpack_and_buffers_share_any_layout(consumer, layout):
    array, tensor = lender(layout)
    lent = SHARERS[consumer](tensor)
    assert_array_equal(lent, array, strict=True)
    assert (lent.ctypes.data, lent.strides) == (array.ctypes.data, array.strides)
    assert lent.flags.writeable == (layout != "readonly")
    assert lent.flags.aligned == (layout != "misaligned")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dlpack_copy_is_aligned_writable_and_apart(layout):
    array, tensor = lender(layout)
    lent = np.from_dlpack(tensor, copy=True)
    assert_array_equal(lent, array, strict=True)
    assert (lent.flags.writeable, lent.ctypes.data % 64) == (True, 0)
    assert not np.shares_memory(lent, array)


def test_an_unversioned_capsule_is_refused_for_read_only_memory():
    with pytest.raises(ef.ExchangeError, match="read-only"):
        lender("readonly")[1].__dlpack__()


UNFIT_FOR_TORCH = {"misaligned": "multiple of", "reversed": "negative", "readonly": "read-only"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int16", "float32", "complex128"])
@pytest.mark.parametrize("consume", [ef.Tensor.torch, torch.from_dlpack, torch.as_tensor])
def test_torch_gets_a_copy_of_just_what_it_cannot_use(consume, dtype, layout):
    array, tensor = lender(layout, dtype)
    lent = consume(tensor)
    assert (lent.data_ptr() == array.ctypes.data) == (layout not in UNFIT_FOR_TORCH)
    assert lent.data_ptr() % array.itemsize == 0
    assert_array_equal((lent * lent).numpy(), array * array, strict=True)


@pytest.mark.parametrize(("layout", "reason"), UNFIT_FOR_TORCH.items())
def test_torch_is_told_why_when_it_forbids_the_copy(layout, reason):
    with pytest.raises(ef.CopyError, match=reason):
        torch.from_dlpack(lender(layout)[1], copy=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_asarray_is_refused_rather_than_left_to_guess(layout):
    """It would take the buffer, and flatten it. torch words the refusal itself."""
    with pytest.raises(RuntimeError, match="buffer"):
        torch.asarray(lender(layout)[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_asarray_takes_plain_bytes(layout):
    array, tensor = lender(layout, "uint8", (32,))
    if array.flags.c_contiguous and array.flags.writeable:
        lent = torch.asarray(tensor, dtype=torch.uint8)
        assert (lent.data_ptr(), lent.tolist()) == (array.ctypes.data, array.tolist())
    else:
        with pytest.raises(RuntimeError, match="buffer"):
            torch.asarray(tensor, dtype=torch.uint8)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_jax_computes_right_values_or_refuses(layout):
    array, tensor = lender(layout)
    assert_array_equal(jnp.asarray(tensor) * 2, array * 2)
    if not array.flags.c_contiguous:
        with pytest.raises(jax.errors.JaxRuntimeError, match="striding"):
            jnp.from_dlpack(tensor)
        return
    lent = jnp.from_dlpack(tensor)
    assert (lent.unsafe_buffer_pointer() == array.ctypes.data) == (array.ctypes.data % 64 == 0)
    assert_array_equal(lent * 2, array * 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_operand_is_handed_to_jax_or_to_torchs_graph_in_any_layout(layout):
    array, _ = lender(layout)
    for operand in (array, memoryview(array)):
        traced = jax.jit(lambda x: ef.einsum("ij,j->i", operand, x))(jnp.ones(8))
        assert_array_equal(traced, array.sum(1))
        x = torch.ones(8, requires_grad=True)
        ef.einsum("ij,j->", operand, x).backward()
        assert_array_equal(x.grad.numpy(), array.sum(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pyarrow_shares_or_refuses(layout):
    array, tensor = lender(layout)
    if layout == "reversed":
        with pytest.raises(pa.ArrowInvalid, match="negative"):
            pa.Tensor.from_dlpack(tensor)
    else:
        lent = pa.Tensor.from_dlpack(tensor)
        assert_array_equal(lent.to_numpy(), array, strict=True)
        assert lent.to_numpy().ctypes.data == array.ctypes.data
        assert lent.is_mutable == (layout != "readonly")
    if array.flags.c_contiguous:
        buffer = pa.py_buffer(tensor)
        assert (buffer.address, buffer.size) == (array.ctypes.data, array.nbytes)
        assert buffer.is_mutable == (layout != "readonly")
    else:
        with pytest.raises(BufferError, match="contiguous"):
            pa.py_buffer(tensor)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tensor_is_bytes_to_the_standard_library(layout):
    array, tensor = lender(layout)
    assert bytes(tensor) == array.tobytes()
    array, tensor = lender(layout, "uint8", (32,))
    source, before = io.BytesIO(bytes(range(100, 132))), array.tolist()
    if array.flags.c_contiguous and array.flags.writeable:
        assert (source.readinto(tensor), array.tolist()) == (32, list(range(100, 132)))
    else:
        with pytest.raises(TypeError, match="read-write"):
            source.readinto(tensor)
        assert array.tolist() == before


def test_a_buffer_is_refused_where_the_type_would_be_guessed():
    with pytest.raises(ef.ExchangeError, match="neither a shape nor a type"):
        ef.ones(3).__buffer__(inspect.BufferFlags.WRITABLE)
    with pytest.raises(TypeError, match="bfloat16"):
        memoryview(ef.ones(3, dtype="bfloat16"))
    assert np.asarray(ef.ones(3, dtype="bfloat16")).tolist() == [1] * 3


def test_a_buffer_holds_the_memory_until_it_is_released(reference_counting_alone):
    memory, freed = np.arange(4.0), []
    with memoryview(ef.from_pointer(memory.ctypes.data, 4, float, deleter=freed.append)) as view:
        view[1] = 7
        assert (freed, memory[1]) == ([], 7)
    assert freed == [memory.ctypes.data]


def test_deleters_run_once_at_exit_behind_torch_jax_and_arrow():
    code = """
    import os, jax.numpy as jnp, pyarrow as pa, torch
    memory = ef.ones(16, dtype="float32")
    def borrowed(name):
        say = lambda _: os.write(1, name + b" ")
        return ef.from_pointer(memory.data_ptr(), 16, "float32", owner=memory, deleter=say)
    kept = [
        borrowed(b"torch").torch(),
        jnp.from_dlpack(borrowed(b"jax")),
        pa.py_buffer(borrowed(b"arrow")),
    ]
    os.write(1, b"end ")
    """
    first, *rest = run_python(code).split()
    assert (first, sorted(rest)) == ("end", ["arrow", "jax", "torch"])


# Borrowing through Arrow's C data interface


class Arrow:
    """Has that interface and no other."""

    def __init__(self, array):
        self.__arrow_c_array__ = array.__arrow_c_array__


NUMBERS = [f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)]


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("start", [0, 11])
def test_arrow_numbers_are_borrowed_in_place(dtype, start):
    values = np.arange(20).astype(dtype)
    tensor = ef.asarray(Arrow(pa.array(values)[start:17]), copy=False)
    assert_array_equal(tensor.numpy(), values[start:17], strict=True)
    assert (tensor.data_ptr(), tensor.readonly) == (values[start:].ctypes.data, True)


def test_the_offsets_of_nested_arrow_lists_add_up():
    values = np.arange(100.0)
    pairs = pa.FixedSizeListArray.from_arrays(pa.array(values)[4:], 2)
    blocks = pa.FixedSizeListArray.from_arrays(pairs[3:], 5)[2:6]
    tensor = ef.asarray(Arrow(blocks), copy=False)
    assert (tensor.tolist(), tensor.data_ptr()) == (blocks.to_pylist(), values[30:].ctypes.data)
    assert_array_equal(ef.einsum("nij->n", Arrow(blocks)), values[30:70].reshape(4, 10).sum(1))


@pytest.mark.parametrize(
    ("array", "shape"),
    [
        (pa.array([], pa.int8()), (0,)),
        (pa.array([1, None])[2:], (0,)),
        (pa.array([], pa.list_(pa.int8(), 3)), (0, 3)),
        (pa.array([[], []], pa.list_(pa.int8(), 0)), (2, 0)),
    ],
)
def test_empty_arrow_arrays(array, shape):
    assert ef.asarray(Arrow(array)).numpy().shape == shape


@pytest.mark.parametrize("form", ["numbers", "null rows", "nulls within rows"])
def test_just_the_arrow_slices_that_hold_a_null_are_refused(form):
    rows = [n if form == "numbers" else [n, n, n] for n in range(20)]
    for n in (7, 16):
        rows[n] = [n, None, n] if form == "nulls within rows" else None
    array = pa.array(rows, pa.int32() if form == "numbers" else pa.list_(pa.int32(), 3))
    for start in range(20):
        for stop in range(start + 1, 21):
            if nulls := sum(start <= n < stop for n in (7, 16)):
                with pytest.raises(ef.ExchangeError, match=f"{nulls} nulls"):
                    ef.asarray(Arrow(array[start:stop]))
            else:
                assert ef.asarray(Arrow(array[start:stop])).tolist() == rows[start:stop]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (pa.array([True]), "bits"),
        (pa.array([1, 1]).dictionary_encode(), "dictionary"),
        (pa.array([1], pa.timestamp("s")), "time"),
        (pa.array([[1]]), "nested"),
        (pa.record_batch({"a": [1]}), "table"),
    ],
)
def test_arrow_types_that_are_not_plain_numbers_are_refused(array, message):
    with pytest.raises(ef.ElementError, match=message):
        ef.asarray(Arrow(array))


def test_bad_arrow_capsules_are_refused():
    source, (schema, array) = Arrow(pa.array([1])), pa.array([1]).__arrow_c_array__()
    source.__arrow_c_array__ = lambda *_: (schema, array)
    pa.array(source)
    with pytest.raises(ef.ExchangeError, match="used already"):
        ef.asarray(source)
    for wrong in (None, (schema,), (1, 2), (array, schema)):
        source.__arrow_c_array__ = lambda: wrong
        with pytest.raises(ef.ExchangeError, match="pair of capsules"):
            ef.asarray(source)


Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
RELEASE_OFFSET = 64


def test_an_arrow_array_is_released_once_with_its_last_view(reference_counting_alone):
    values, releases = np.arange(6.0), []
    alive, pending = weakref.ref(values), [pa.array(values).__arrow_c_array__()]
    address = _capsule_pointer(pending[0][1], b"arrow_array")
    slot = ctypes.c_void_p.from_address(address + RELEASE_OFFSET)
    original = Release(slot.value)
    counting = Release(lambda array: releases.append(original(array)))
    slot.value = ctypes.cast(counting, ctypes.c_void_p).value
    tensor = ef.asarray(SimpleNamespace(__arrow_c_array__=pending.pop))
    export = np.from_dlpack(tensor[2:])
    del values, tensor
    assert (len(releases), export.tolist()) == (0, [2, 3, 4, 5])
    del export
    assert (len(releases), alive()) == (1, None)


def test_a_refused_arrow_array_is_released(reference_counting_alone):
    before = pa.total_allocated_bytes()
    with contextlib.suppress(ef.ExchangeError):
        ef.asarray(Arrow(pa.array([1, None] * 100)))
    assert pa.total_allocated_bytes() == before
