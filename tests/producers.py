"""Hand-made lenders, for what real libraries will not produce on request."""

import ctypes
import struct

import numpy as np

from einfuse.runtime.support import capsule_pointer, permanent, python_function

DEVICE_ADDRESS = 0x7000_0000_0000_0000
"""Not mapped, so the host crashes if it reads there."""
_new_capsule = python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
_capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_producers = []
"""Each must outlive its tensors, to be told of their deletion."""


class Producer:
    """A DLPack tensor of float64 with any header, which counts the calls to its deleter."""

    def __init__(self, shape=(2, 3), **fields):
        _producers.append(self)
        self.values = np.arange(12.0)
        self.deleted, self.requests = 0, []
        self.fields = {
            "data": self.values.ctypes.data,
            "device": (1, 0),
            "type": (2, 64, 1),
            "rank": len(shape),
            "strides": None,
            "offset": 0,
            "version": (1, 3),
            "flags": 0,
        } | fields
        self.deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._delete)
        self.axes = [
            np.array(axes, np.int64) if axes else None for axes in (shape, self.fields["strides"])
        ]

    def _delete(self, _):
        self.deleted += 1

    def capsule(self):
        f, deleter = self.fields, ctypes.cast(self.deleter, ctypes.c_void_p).value
        axes = [0 if array is None else array.ctypes.data for array in self.axes]
        tensor = struct.pack(
            "=QiiiBBHQQQ", f["data"], *f["device"], f["rank"], *f["type"], *axes, f["offset"]
        )
        if f["version"] is None:
            name, image = b"dltensor", tensor + struct.pack("=QQ", 0, deleter)
        else:
            name, image = (
                b"dltensor_versioned",
                struct.pack("=IIQQQ", *f["version"], 0, deleter, f["flags"]) + tensor,
            )
        self.last = _new_capsule(permanent(image), permanent(name), None)
        return self.last

    @property
    def was_consumed(self):
        return _capsule_name(self.last).startswith(b"used_")

    def __dlpack_device__(self):
        return self.fields["device"]

    def __dlpack__(self, **request):
        self.requests.append(request)
        return self.capsule()


def read_capsule(capsule):
    """The fields of a versioned capsule."""
    image = ctypes.string_at(capsule_pointer(capsule, b"dltensor_versioned"), 80)
    names = "major minor context deleter flags data device index rank code bits lanes shape strides offset"
    return dict(zip(names.split(), struct.unpack("=IIQQQQiiiBBHQQQ", image), strict=True))


class DeviceArray:
    def __init__(self, **fields):
        described = {
            "shape": (4, 6),
            "typestr": "<f4",
            "data": (DEVICE_ADDRESS, False),
            "version": 3,
        }
        self.__cuda_array_interface__ = described | fields
