import importlib.util

import pytest

from knaplab.peak.checkpoints import splitting

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="module")
def few_counts():
    """Each count of pieces costs a trace. The tests of architectures try them all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_CHUNK_COUNTS", (4, 32))
        patch.setattr(splitting, "_TILE_COUNTS", (2, 8))
        yield
