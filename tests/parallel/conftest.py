import pytest

from tests.checkpoints import write_checkpoint
from tests.text.vocabularies import TEMPLATE, write_byte_level


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", vocab_size=320)
    return write_byte_level(folder, template=TEMPLATE)
