import pytest


@pytest.fixture
def card(request):
    """The stand-in GPU: an H100, or the card that an indirect parameter names."""
    pytest.importorskip("torch")
    from tests.pytorch.gpu.stand_in import standing_in

    with standing_in(getattr(request, "param", "H100")) as card:
        yield card
