import logging

import pytest


@pytest.fixture(autouse=True, scope="session")
def no_structured_trace():
    """pytest listens to loggers that do not propagate, and a listener turns PyTorch's trace on."""
    logging.getLogger("torch.__trace").propagate = True
