import pytest

from tests.on_device import device


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """Runs that ask for `auto` get the second device."""
    device.stand_in(monkeypatch)
    return device.card
