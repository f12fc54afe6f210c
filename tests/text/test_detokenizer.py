import random

import pytest

from minimoe.text.detokenizer import Detokenizer
from minimoe.text.tokenizer import Tokenizer
from tests.text.vocabularies import CORPUS, write_byte_level, write_sentencepiece


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_level(tmp_path_factory.mktemp("tokenizer"), added=["<think>"]))


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_give_the_library_decoding(tokenizer, skip):
    rng = random.Random(0)
    valid = tokenizer.encode(CORPUS + "😀")
    for _ in range(1000):
        start = rng.randrange(len(valid))
        ids = valid[start : start + rng.randint(0, 30)]
        for token in rng.choices(range(340), k=rng.randint(0, 8)):  # some lie past the vocabulary
            ids.insert(rng.randint(0, len(ids)), token)
        detokenizer = Detokenizer(tokenizer, skip)
        text = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
        assert text == tokenizer.decode(ids, skip)


def test_an_emoji_of_four_tokens_comes_out_whole(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    ids = tokenizer.encode("😀", add_special_tokens=False)
    assert [detokenizer.push(token) for token in ids] == ["", "", "", "😀"]
    assert (*map(detokenizer.push, ids[:2]), detokenizer.flush()) == ("", "", "\ufffd")


def test_sentencepiece_text_continues_its_prompt(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path))
    ids = tokenizer.encode("ab ab é😀\n a")
    detokenizer = Detokenizer(tokenizer)
    assert tokenizer.decode(ids[:2]) + "".join(detokenizer.push(i) for i in ids[2:]) == "ab ab é😀\n a"
