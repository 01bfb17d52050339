"""Borrowing from real libraries and protocols, and lending back."""

import array
import ctypes
import mmap
import pickle
from types import SimpleNamespace

import cffi
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal

import einfuse as ef
from einfuse import dtypes
from einfuse.memory import dlpack
from tests.producers import Producer, read_capsule
from tests.support import run_python


def address(obj):
    if isinstance(obj, torch.Tensor | ef.Tensor):
        return obj.data_ptr()
    if isinstance(obj, jax.Array):
        return obj.unsafe_buffer_pointer()
    return np.asarray(obj).ctypes.data


def described(**interface):
    return SimpleNamespace(__array_interface__=interface)


class TableOnly:
    """Lends through the C exchange table, and has no `__dlpack__`."""

    @staticmethod
    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
    def _export(lender, result):
        result[0] = dlpack.capsule_pointer(lender.producer.capsule(), b"dltensor_versioned")
        return 0

    _table = (ctypes.c_int64 * 7)(1, 0, 0, ctypes.cast(_export.__func__, ctypes.c_void_p).value)
    __dlpack_c_exchange_api__ = dlpack.python_function(
        "PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3
    )(ctypes.addressof(_table), dlpack.permanent(b"dlpack_exchange_api"), None)

    def __init__(self, producer):
        self.producer = producer


LENDERS = {
    "numpy": (lambda a: a, True),
    "numpy subclass": (np.ma.array, True),
    "torch": (torch.from_numpy, True),
    "parameter": (lambda a: torch.nn.Parameter(torch.from_numpy(a)), True),
    "jax": (jnp.from_dlpack, False),
    "arrow tensor": (pa.Tensor.from_numpy, True),
    "arrow lists": (lambda a: pa.FixedSizeListArray.from_arrays(a.ravel(), 4), False),
    "arrow tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray, False),
    "memoryview": (memoryview, True),
    "interface": (lambda a: SimpleNamespace(__array_interface__=a.__array_interface__), True),
    "ctypes": (np.ctypeslib.as_ctypes, True),
    "cffi": (lambda a: cffi.FFI().from_buffer("float[3][4]", a), True),
    "versioned capsule": (lambda a: a.__dlpack__(max_version=(1, 0)), True),
    "legacy capsule": (lambda a: a.__dlpack__(), False),
    "torch's legacy capsule": (lambda a: torch.utils.dlpack.to_dlpack(torch.from_numpy(a)), True),
}
CONSUMERS = {
    "numpy()": ef.Tensor.numpy,
    "np.asarray": np.asarray,
    "np.from_dlpack": np.from_dlpack,
    "memoryview()": lambda t: np.asarray(t.memoryview()),
    "torch()": ef.Tensor.torch,
    "torch.from_dlpack": torch.from_dlpack,
    "jax": jnp.from_dlpack,
    "arrow": lambda t: pa.Tensor.from_dlpack(t).to_numpy(),
    "einfuse": ef.from_dlpack,
}


@pytest.fixture
def values():
    return ef.einsum("ij->ij", np.arange(12, dtype=np.float32).reshape(3, 4))


@pytest.mark.parametrize("name", LENDERS)
def test_borrowing_shares_memory(name, values):
    lend, writable = LENDERS[name]
    tensor = ef.asarray(lend(values), copy=False)
    assert (tensor.data_ptr(), tensor.shape, tensor.strides) == (address(values), (3, 4), (4, 1))
    assert (tensor.dtype, tensor.device, tensor.readonly) == (np.float32, "cpu", not writable)
    values[0, 1] = -1
    assert tensor.tolist() == values.tolist()
    if writable:
        tensor[2, 3] = -2
        assert values[2, 3] == -2


@pytest.mark.parametrize("name", CONSUMERS)
def test_lending_shares_memory(name, values):
    tensor = ef.asarray(values)
    lent = CONSUMERS[name](tensor)
    assert address(lent) == tensor.data_ptr()
    tensor[0, 1] = -1
    assert lent.tolist() == tensor.tolist()
    if name not in ("jax", "arrow"):
        lent[2, 3] = -2
        assert tensor[2, 3].item() == -2


@pytest.mark.parametrize("name", [name for name in dtypes.STORABLE if hasattr(torch, name)])
def test_every_type_goes_round_numpy_torch_and_jax(name):
    source = np.array([1, 2, 4]).astype(dtypes.STORABLE[name].numpy)
    lent = ef.asarray(source, copy=False).torch()
    assert (lent.dtype, lent.data_ptr()) == (getattr(torch, name), address(source))
    assert_array_equal(ef.asarray(lent, copy=True).numpy(), source, strict=True)
    with jax.enable_x64():
        assert_array_equal(ef.asarray(jnp.asarray(source), copy=False).numpy(), source, strict=True)


@pytest.mark.parametrize(
    "awkward",
    [
        lambda a: a[::-1, ::-2],
        lambda a: a.T[1:, ::2],
        lambda a: np.broadcast_to(a[0], (5, 4)),
        lambda a: a[1, 2, ...],
        lambda a: a[:0],
        lambda a: a > 4,
        lambda a: a.view(np.uint8).ravel()[1:9].view(np.float32),
        lambda a: a.astype(ml_dtypes.bfloat16).T,
    ],
)
def test_awkward_arrays_are_shared_both_ways(awkward, values):
    source = awkward(values)
    tensor = ef.asarray(source, copy=False)
    for back in (tensor.numpy(), ef.from_dlpack(tensor.__dlpack__(max_version=(1, 0))).numpy()):
        assert_array_equal(back, source, strict=True)
        assert not source.size or (address(back), back.strides) == (address(source), source.strides)
        assert back.flags.writeable == source.flags.writeable


@pytest.mark.parametrize(
    ("make", "expected", "reason"),
    [
        (lambda: np.array([1, 2], ">f4"), [1, 2], "byte order"),
        (lambda: np.array([(0, 1), (0, 2)], "u1,<f4")["f1"], [1, 2], r"strides, \(5,\) bytes"),
        (lambda: torch.tensor([1 + 2j]).conj(), [1 - 2j], "conjugated"),
        (lambda: torch.tensor([1 + 2j]).conj().imag, [-2], "negated"),
        (lambda: pa.chunked_array([[1], [2]]), [1, 2], "2 chunks"),
        (lambda: [[1, 2]], [[1, 2]], "list has no array memory"),
        (lambda: np.float32(3), 3, "no array memory"),
    ],
)
def test_what_cannot_be_shared_is_copied_or_refused_by_name(make, expected, reason):
    assert ef.asarray(make()).tolist() == expected
    with pytest.raises(ef.CopyError, match=reason):
        ef.asarray(make(), copy=False)


def test_copy_and_dtype(values):
    for tensor in (
        ef.asarray(values, copy=True),
        ef.asarray(ef.asarray(values), copy=True),
        ef.asarray(values, "int8"),
    ):
        assert not np.shares_memory(tensor.numpy(), values)
        assert tensor.tolist() == values.tolist()
    assert ef.asarray(values, torch.float32, "cpu", copy=False).data_ptr() == address(values)
    with pytest.raises(ValueError, match="needs a copy"):
        ef.asarray(values, np.float64, copy=False)
    assert ef.asarray([2**63 + 1, 1], "uint64").tolist() == [2**63 + 1, 1]
    owned = ef.zeros(3)
    assert ef.asarray(owned, copy=True).data_ptr() != owned.data_ptr()


def test_buffers_of_the_standard_library_and_arrow_arrays():
    assert ef.asarray(array.array("l", [1, -2])).tolist() == [1, -2]
    assert ef.asarray(b"ab").readonly
    column = pa.array([None, 2.0, 3.0])
    assert ef.asarray(column[1:]).data_ptr() == column.buffers()[1].address + 8
    assert ef.asarray(pa.chunked_array([column[1:]]), copy=False).tolist() == [2, 3]
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=(1, 2, 0))
    cubes = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(np.arange(48), 24)
    )
    assert_array_equal(ef.asarray(cubes), np.arange(48).reshape(2, 2, 3, 4).transpose(0, 2, 3, 1))


def test_a_map_cannot_close_nor_a_bytearray_grow_under_a_view(tmp_path):
    np.save(tmp_path / "saved.npy", np.arange(4.0))
    saved, mapped, grown = np.load(tmp_path / "saved.npy", "r"), mmap.mmap(-1, 16), bytearray(8)
    for lender, upset in ((saved, saved._mmap.close), (mapped, mapped.close), (grown, grown.clear)):
        view = ef.asarray(lender)[1:]
        with pytest.raises(BufferError):
            upset()
        del view
        upset()


def test_a_map_is_held_through_any_chain_of_views():
    mapped = mmap.mmap(-1, 80)
    windows = np.lib.stride_tricks.sliding_window_view(np.ndarray(10, buffer=mapped), 3)
    view = ef.asarray(memoryview(windows))
    with pytest.raises(BufferError):
        mapped.close()
    assert view[-1, -1].item() == 0


def test_read_only_stays_read_only(values):
    values.flags.writeable = False
    view = ef.asarray(values).mT[1:].reshape(3, 3, 1)
    for write in (
        lambda: view.fill_(0),
        lambda: view.__setitem__(0, 1),
        lambda: ef.einsum("ijk->ijk", view, out=view),
    ):
        with pytest.raises(ef.ReadOnlyError):
            write()
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.numpy().flags.writeable = True
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()
    assert view.memoryview().readonly
    assert view.weak().lock().readonly
    assert not np.from_dlpack(view).flags.writeable
    view.torch().zero_()
    torch.from_dlpack(view).zero_()
    assert values.sum() == 66


def test_torch_gets_a_copy_of_negative_strides():
    code = """
    import torch
    backwards = ef.asarray(np.arange(3.0))[::-1]
    print(backwards.torch().tolist(), torch.from_dlpack(backwards).tolist())
    print(np.from_dlpack(backwards).ctypes.data == backwards.data_ptr())
    """
    assert run_python(code) == "[2.0, 1.0, 0.0] [2.0, 1.0, 0.0]\nTrue"


def test_a_torch_tensor_changed_in_place_after_borrowing():
    source = torch.arange(6.0).reshape(2, 3).clone()
    view = ef.asarray(source)[1]
    source.t_()
    assert view.tolist() == [3, 4, 5]
    source.resize_(1 << 22)
    assert view.tolist() == [3, 4, 5]
    source[3] = -1
    assert view.tolist() == [-1, 4, 5]
    source.untyped_storage().resize_(8)
    for use in (view.tolist, view.numpy, view.__dlpack__, lambda: ef.einsum("i->", view)):
        with pytest.raises(ef.ExchangeError, match="freed or shrunk"):
            use()


@pytest.mark.parametrize("lend", [ef.Tensor.numpy, np.from_dlpack, ef.Tensor.torch])
def test_lending_torch_memory_on_pins_it(lend):
    source = torch.ones(4)
    lent = lend(ef.asarray(source))
    with pytest.raises(RuntimeError, match="not resizable"):
        source.resize_(1 << 22)
    assert lent.tolist() == [1] * 4


def test_a_write_to_borrowed_torch_memory_is_seen_by_its_autograd():
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    ef.asarray(weight).fill_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((2, 2), {"offset": 16}, [[2, 3], [4, 5]]),
        ((2,), {"offset": 32, "strides": (-3,)}, [4, 1]),
        ((), {"offset": 8}, 1),
        ((0, 3), {"data": 0}, []),
        ((2,), {"version": None}, [0, 1]),
        ((2,), {"version": (1, 99)}, [0, 1]),
        ((2,), {"device": (3, 0)}, [0, 1]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda p: p, Producer.capsule])
def test_unusual_dlpack_tensors(shape, fields, expected, wrap):
    producer = Producer(shape, **fields)
    tensor = ef.from_dlpack(wrap(producer))
    assert (tensor.tolist(), tensor.device, producer.deleted) == (expected, "cpu", 0)
    assert tensor.readonly == (producer.fields["version"] is None)
    assert read_capsule(tensor.__dlpack__(max_version=(1, 0)))["major"] == 1
    del tensor
    assert producer.deleted == 1


@pytest.mark.parametrize(
    ("shape", "fields", "message"),
    [
        ((2,), {"version": (2, 0)}, "version 2.0"),
        ((2,), {"type": (3, 64, 1)}, "type code 3"),
        ((2,), {"type": (2, 32, 4)}, "4 lanes"),
        ((2,), {"data": 0}, "null"),
        ((2,), {"data": 0, "offset": 8}, "null"),
        ((-2,), {}, "negative"),
        ((2**40, 2**40), {}, "overflows"),
        ((4,), {"strides": (2**61,)}, "overflows"),
        ((2,), {"rank": 65}, "65 axes"),
        ((2,), {"device": (8, 0)}, "neither a CPU nor a CUDA"),
    ],
)
def test_a_refused_capsule_is_left_to_its_owner(shape, fields, message):
    producer = Producer(shape, **fields)
    with pytest.raises(BufferError, match=message):
        ef.from_dlpack(producer.capsule())
    assert (producer.was_consumed, producer.deleted) == (False, 0)


def test_a_capsule_is_used_once():
    producer = Producer()
    tensor = ef.from_dlpack(producer.capsule())
    with pytest.raises(ef.ExchangeError, match="used already"):
        ef.from_dlpack(producer.last)
    del tensor
    assert producer.deleted == 1


def test_producers_that_are_old_or_that_copy():
    class Old(Producer):
        def __dlpack__(self, stream=None):
            return self.capsule()

    old, copying = Old(version=None), Producer(flags=dlpack.IS_COPIED)
    assert ef.from_dlpack(old, copy=False).data_ptr() == address(old.values)
    with pytest.raises(BufferError, match="made a copy"):
        ef.from_dlpack(copying, copy=False)
    assert copying.requests == [{"stream": None, "max_version": (1, 3), "copy": False}]
    assert (old.deleted, copying.deleted) == (1, 1)


def test_the_exchange_table():
    good, bad = Producer(), Producer(type=(3, 64, 1))
    assert ef.asarray(TableOnly(good)).tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ef.ElementError):
        ef.asarray(TableOnly(bad))
    assert (good.deleted, bad.deleted) == (1, 1)


def test_dlpack_keywords(values):
    view = ef.asarray(values)[1:]
    capsule = view.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=False)
    shared = read_capsule(capsule)
    assert (shared["data"], shared["offset"], shared["flags"], shared["minor"]) == (
        view.data_ptr(),
        0,
        0,
        3,
    )
    capsule = view.__dlpack__(max_version=(2, 0), copy=True)
    assert read_capsule(capsule)["flags"] == dlpack.IS_COPIED
    assert read_capsule(capsule)["data"] != view.data_ptr()
    capsule = view[:0].__dlpack__(max_version=(1, 0))
    assert read_capsule(capsule)["data"] == 0
    assert '"dltensor"' in repr(view.__dlpack__(max_version=(0, 8)))
    with pytest.raises(BufferError, match="cuda:0"):
        view.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream must be None"):
        view.__dlpack__(stream=1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pa.array([1, None]), BufferError, "1 nulls"),
        (lambda: pa.array([[1, None]], pa.list_(pa.int8(), 2)), BufferError, "1 nulls"),
        (lambda: pa.array([True]), BufferError, "packs booleans"),
        (lambda: pa.array(["a"]), TypeError, "type string"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
        (
            lambda: SimpleNamespace(
                __array_interface__=np.ones(1).__array_interface__ | {"mask": 1}
            ),
            BufferError,
            "mask",
        ),
        (lambda: [np.ma.array([1, 2], mask=[0, 1])], ValueError, "masked"),
        (lambda: pa.table({"a": [1, None]}), BufferError, "table"),
        (lambda: described(shape=(9,), typestr="<f8", data=bytearray(8)), BufferError, "buffer"),
        (
            lambda: described(shape=(1,), typestr="<f8", data=bytearray(8), version=9),
            BufferError,
            "version 9",
        ),
        (lambda: np.array(["a"]), TypeError, "type str"),
        (lambda: [[1], [2, 3]], ValueError, "not an array"),
        (lambda: None, TypeError, "type object"),
        (lambda: torch.ones(2).to_sparse(), BufferError, "not dense"),
        (lambda: torch.ones(2, device="meta"), BufferError, "meta"),
        (lambda: ctypes.pointer(ctypes.c_int()), TypeError, "from_pointer"),
        (lambda: cffi.FFI().new("int *"), TypeError, "from_pointer"),
    ],
)
def test_what_cannot_be_borrowed(make, error, message):
    before = ef.memory_stats().storages
    with pytest.raises(error, match=message) as raised:
        ef.asarray(make())
    assert isinstance(raised.value, ef.EinfuseError)
    assert ef.memory_stats().storages <= before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pickling(dtype, values):
    tensor, buffers = ef.asarray(values, dtype), []
    shared = pickle.loads(pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers=buffers)
    assert (shared.data_ptr(), shared.dtype) == (tensor.data_ptr(), tensor.dtype)
    assert pickle.loads(pickle.dumps(tensor[::-1, 1:], 4)).tolist() == values[::-1, 1:].tolist()


def test_a_stored_pickle_opens():
    stored = b"ceinfuse.tensor\nunpickle\n(cnumpy\narray\n((lp0\nI16256\naVuint16\ntRVbfloat16\ntR."
    assert pickle.loads(stored).tolist() == [1.0]


@pytest.mark.parametrize(
    ("makers", "expected"),
    [
        ((jnp.asarray, np.asarray), jax.Array),
        ((ef.asarray, np.asarray), ef.Tensor),
        ((ef.asarray, torch.from_numpy), ef.Tensor),
        ((jnp.asarray, ef.asarray), ef.Tensor),
        ((memoryview, pa.array), ef.Tensor),
        ((memoryview, torch.from_numpy), torch.Tensor),
        ((lambda a: SimpleNamespace(__array__=lambda *_, **__: a), list), np.ndarray),
    ],
)
def test_einsum_takes_every_kind_and_gives_the_right_one(makers, expected):
    line = np.float32([1, 2])
    ef.einsum("i,j", line, line)
    for _ in range(2):
        result = ef.einsum("i,j", *(make(line) for make in makers))
        assert isinstance(result, expected)
        assert result.tolist() == [[1, 2], [2, 4]]


def test_einsum_with_jax_and_our_tensors():
    assert ef.einsum("i,i", jnp.ones(2, jnp.int32), jnp.ones(2, jnp.float16)).dtype == jnp.float16
    out = ef.zeros((2, 2))
    assert ef.einsum("i,j", jnp.ones(2), [1, 2], out=out.mT).tolist() == [[1, 2], [1, 2]]
    assert out.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(ef.OperandError, match="JAX and torch"):
        ef.einsum("i,i", jnp.ones(2), torch.ones(2))
    with pytest.raises(ef.OperandError, match="never change"):
        ef.einsum("i->i", jnp.ones(2), out=jnp.ones(2))
    with pytest.raises(ef.GradientError):
        ef.einsum("i,i", ef.ones(2), torch.ones(2, requires_grad=True))


def test_a_producer_on_an_unknown_device_is_asked_for_the_host():
    producer = Producer()
    producer.__dlpack_device__ = lambda: (10, 0)
    assert ef.from_dlpack(producer, device="cpu").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert producer.requests[0]["dl_device"] == (1, 0)
