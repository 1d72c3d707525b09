import pytest

from framework.model.ops.fusion import compiling


@pytest.fixture(autouse=True)
def fused_functions_compile():
    with compiling():
        yield
