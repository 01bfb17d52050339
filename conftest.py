import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

# These import CuPy, which the tests do not need.
collect_ignore_glob = ["src/einfuse/frameworks/cupy/*"]

_common = {
    "phases": [Phase.generate],
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=20, derandomize=True, **_common)
settings.register_profile("long", max_examples=int(os.environ.get("EXAMPLES", "1000")), **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def reference_counting_alone():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    os.environ["EINFUSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def traced(monkeypatch):
    """Even a small call is traced."""
    monkeypatch.setenv("EINFUSE_ALWAYS_TRACE", "1")


@pytest.fixture(params=["0", "1"], ids=["default", "traced"])
def both_ways(request, monkeypatch):
    monkeypatch.setenv("EINFUSE_ALWAYS_TRACE", request.param)
