"""Views, copies and constructors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import einfuse as ef

shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@settings(max_examples=400)
@given(shapes, st.data())
def test_views_agree_with_numpy(shape, data):
    array = numbered(shape)
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    tensor, expected = ef.asarray(array)[key], np.asarray(array[key])
    order = data.draw(st.permutations(range(expected.ndim)))
    tensor, expected = tensor.transpose(order), expected.transpose(order)
    assert_array_equal(tensor.numpy(), expected, strict=True)
    assert np.shares_memory(tensor.numpy(), array) == bool(expected.size)

    divisors = [n for n in range(1, expected.size + 1) if expected.size % n == 0] or [0]
    first = data.draw(st.sampled_from(divisors))
    wanted = (first, 1, expected.size // max(first, 1))
    assert_array_equal(tensor.reshape(wanted, copy=True), expected.reshape(wanted))
    try:
        expected = expected.reshape(wanted, copy=False)
    except ValueError:
        with pytest.raises(ef.CopyError, match="copy=True"):
            tensor.reshape(wanted)
    else:
        assert_array_equal(tensor.reshape(*wanted), expected)


@given(shapes, st.data())
def test_assignment_agrees_with_numpy(shape, data):
    array, expected = numbered(shape), numbered(shape)
    key = data.draw(arrays.basic_indices(shape))
    source = -numbered(expected[key].shape[data.draw(st.integers(0, 2)) :]) + 0.5
    ef.asarray(array)[key] = expected[key] = source
    assert_array_equal(array, expected)


def test_an_overlapping_copy():
    line = ef.asarray(np.arange(5000))
    line[1:] = line[:-1]
    assert line.tolist() == [0, *range(4999)]


def test_relayout_and_the_like():
    images = ef.asarray(numbered((2, 3, 4, 5)))
    planes = images.relayout("NHWC", "NCHW")
    assert (planes.shape, planes.strides, planes.data_ptr()) == (
        (2, 5, 3, 4),
        (60, 1, 20, 5),
        images.data_ptr(),
    )
    assert (images.mT.shape, images.transpose().shape, images.reshape(-1, 4).shape) == (
        (2, 3, 5, 4),
        (5, 4, 3, 2),
        (30, 4),
    )
    assert [len(row) for row in images] == [3, 3]
    assert images.to("cpu") is images


def test_constructors():
    assert_array_equal(ef.zeros((2, 3)).numpy(), np.zeros((2, 3)), strict=True)
    assert_array_equal(ef.ones(2, dtype=bool).numpy(), [True, True], strict=True)
    assert_array_equal(ef.full((), 7).numpy(), np.array(7.0), strict=True)
    assert ef.full(1, 1j).tolist() == [1j]
    assert ef.full(1, 2**63 + 1, "uint64").item() == 2**63 + 1
    assert ef.full([2], 0.5, "float8_e5m2").tolist() == [0.5, 0.5]
    assert ef.empty((0, 3), "bfloat16").tolist() == []
    assert all(ef.empty(size).data_ptr() % 64 == 0 for size in (1, 9, 10**6))


def test_repr():
    assert repr(ef.asarray([[1, 2], [3, 4]])) == "Tensor([[1, 2],\n        [3, 4]], dtype=int64)"
    assert (
        repr(ef.asarray(bytes(5000)))
        == "Tensor([0, 0, 0, ..., 0, 0, 0], shape=(5000,), dtype=uint8, readonly=True)"
    )


def test_dropping_an_imaginary_part_warns():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert ef.asarray([1 + 2j]).astype(float).item() == 1


@pytest.mark.parametrize(
    ("action", "builtin", "message"),
    [
        (lambda t: t[2], IndexError, "index 2 is out of range for axis 0 of size 2"),
        (lambda t: t[0, 0, 0], IndexError, "3 axes"),
        (lambda t: t[..., ...], IndexError, "one ellipsis"),
        (lambda t: t[[0, 1]], IndexError, "not a basic index"),
        (lambda t: t[True], IndexError, "not a basic index"),
        (lambda t: t[::0], IndexError, "step other than 0"),
        (lambda t: t[(None,) * 70], IndexError, "limit is 64"),
        (lambda t: t.reshape(4, -1), ValueError, "6 elements"),
        (lambda t: t.reshape(-2, -3), ValueError, "6 elements"),
        (lambda t: t.transpose(0, 0), ValueError, "repeat"),
        (lambda t: t.transpose(0, 2), IndexError, "not all in range"),
        (lambda t: t.relayout("HW", "CW"), ValueError, "same letters"),
        (
            lambda t: t.copy_([1, 2]),
            ValueError,
            r"shape \(2,\) cannot be broadcast to shape \(2, 3\)",
        ),
        (lambda t: t.fill_(300), ValueError, "300"),
        (lambda t: t.fill_([1, 2, 3]), ValueError, "one number"),
        (lambda t: t.item(), ValueError, "one element"),
        (lambda t: t.to("tpu"), ValueError, "device must be"),
        (lambda t: t.astype("float8_e5m2"), TypeError, "cannot cast"),
        (lambda t: t.astype("bfloat16").memoryview(), BufferError, "bfloat16"),
        (lambda _: ef.zeros(-1), ValueError, "negative"),
        (lambda _: ef.zeros(2.5), TypeError, "must be integers"),
        (lambda _: ef.empty((2**40, 2**40)), MemoryError, "needs"),
        (lambda _: ef.from_dlpack([1]), TypeError, "no __dlpack__"),
    ],
)
def test_mistakes(action, builtin, message):
    tensor = ef.ones((2, 3), "int8")
    with pytest.raises(builtin, match=message) as raised:
        action(tensor)
    assert isinstance(raised.value, ef.EinfuseError)
    assert tensor.tolist() == [[1] * 3] * 2
