import pytest


@pytest.fixture(autouse=True)
def _in_every_test(fresh_accelerator):
    pass
