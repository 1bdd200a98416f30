import pytest

from prunelab.selfcheck import Models
from tests.on_device import device


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("check"))


@pytest.fixture
def vit(models):
    return str(models.vit)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """Runs that ask for `auto` get the second device."""
    device.stand_in(monkeypatch)
    return device.card
