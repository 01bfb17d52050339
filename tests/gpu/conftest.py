import pytest

import einfuse as ef
from tests.gpu import support


@pytest.fixture(autouse=True)
def driver():
    """The stand-in, which must have nothing to complain of afterwards; None on a real GPU."""
    if (standin := support.driver()) is None:
        yield None
        return
    for log in (standin.calls, standin.products, standin.launched_on, standin.violations):
        log.clear()
    yield standin
    standin.is_running.set()
    ef.cuda.synchronize()
    assert not standin.violations
    assert not standin.contexts
