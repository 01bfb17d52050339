"""The modules that stored pickles name. Each of those names is also the package's own, or is given here."""

from __future__ import annotations

import sys
from types import ModuleType

from einfuse.api.kernel import Outline, make_kernel
from einfuse.tensor.tensor import Tensor, WeakTensor, unpickle

_MODULES = (
    "creation",
    "functions",
    "functions.contractions",
    "functions.elementwise",
    "functions.gradients",
    "functions.structure",
    "fused",
    "kernel",
)


def register(package: ModuleType) -> None:
    for name in _MODULES:
        module = sys.modules[f"einfuse.{name}"] = ModuleType(f"einfuse.{name}", __doc__)
        vars(module).update({public: getattr(package, public) for public in package.__all__})
    vars(sys.modules["einfuse.kernel"]).update(Outline=Outline, make_kernel=make_kernel)
    vars(sys.modules["einfuse.tensor"]).update(
        Tensor=Tensor, WeakTensor=WeakTensor, unpickle=unpickle
    )
    sys.modules["einfuse.nn"], sys.modules["einfuse.cuda"] = package.nn, package.cuda
