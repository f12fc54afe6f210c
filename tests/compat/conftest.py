import pytest

from tests.talking_model import write_talking_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny checkpoint of 512 positions and 320 tokens."""
    return str(write_talking_model(tmp_path_factory.mktemp("compat")))
