import pytest

from minimoe.text.tokenizer import Tokenizer
from tests.text.reply_families import FAMILIES, write_tokenizer


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    return {
        family: Tokenizer(write_tokenizer(tmp_path_factory.mktemp(family), family)) for family in FAMILIES
    }
