import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoe.cli.prompt_file import read_entries

PROMPTS = ["Zürich?", "[INST] 日本\u2028語", '"quoted", {braced}']
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(folder, content, name="prompts.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_entries(str(folder / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("\n \n".join(PROMPTS), [1, 3, 5]),
        ("\n" + "\n".join(LINES) + "\n\n", [2, 3, 4]),
        (json.dumps(RECORDS), [1, 1, 1]),
        (json.dumps(RECORDS, indent=2), [2, 5, 8]),
        (json.dumps(PROMPTS, indent=2), [2, 3, 4]),
    ],
)
def test_files_as_people_save_them(tmp_path, text, lines, newline, encoding):
    entries = read(tmp_path, text.replace("\n", newline).encode(encoding))
    assert [(e.line, e.fields, e.error) for e in entries] == [*zip(lines, RECORDS, [None] * 3, strict=True)]


@pytest.mark.parametrize(
    "bad",
    [b'{"prompt": "cut', b'{"prompt":', b"oops", b"12", b'{"prompt": "caf\xe9"}', b'{"a":' * 100_000],
    ids=range(6),
)
@pytest.mark.parametrize("place", range(4))
def test_a_bad_line_loses_no_other(tmp_path, bad, place):
    lines = [line.encode() for line in LINES]
    entries = read(tmp_path, b"\n".join([*lines[:place], bad, *lines[place:]]))
    assert [entry.line for entry in entries if entry.error] == [place + 1]
    assert [entry.fields for entry in entries if not entry.error] == RECORDS


def test_a_bad_item_of_an_array_loses_no_other(tmp_path):
    entries = read(tmp_path, json.dumps(RECORDS, indent=2).replace('"[INST]', "[INST]"), "prompts.json")
    assert [(entry.line, entry.fields) for entry in entries] == [(2, RECORDS[0]), (5, {}), (8, RECORDS[2])]
    assert "not valid JSON" in entries[1].error


@pytest.mark.parametrize(
    "bad", ['{"prompt": "cut}', '{"prompt": oops}', '{"messages": [oops, {"role": "user"}]}', "oops"]
)
@pytest.mark.parametrize("place", range(4))
def test_a_bad_item_of_an_array_on_one_line_loses_no_other(tmp_path, bad, place):
    entries = read(tmp_path, f"[{', '.join([*LINES[:place], bad, *LINES[place:]])}]", "prompts.json")
    assert "not valid JSON" in entries.pop(place).error
    assert [(entry.fields, entry.error) for entry in entries] == [(record, None) for record in RECORDS]


def test_items_that_cannot_be_found_again_are_reported(tmp_path):
    first, rest = read(
        tmp_path, '["a", b", "c"]', "prompts.json"
    )  # quotes no longer tell where a string starts
    assert first.fields == {"prompt": "a"}
    assert rest.error.endswith("nothing was read from line 1, column 7 to the end of the file")


@pytest.mark.parametrize("content", [b"", b"\r\n", b"[]", b"PK\3\4\0\0", "ab".encode("utf-16")[:-1]])
def test_a_file_without_prompts_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match=r"prompts\.json (holds no prompts|is not text)"):
        read(tmp_path, content, "prompts.json")


@pytest.mark.parametrize("first", ['["a", "b"] is a list of what?', '["a", "b"]', '["unclosed'])
def test_plain_lines_may_start_like_an_array(tmp_path, first):
    entries = read(tmp_path, f"{first}\nAnother")
    assert [(e.fields["prompt"], e.error) for e in entries] == [(first, None), ("Another", None)]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_gives_its_prompt_column(tmp_path, separator, encoding):
    prompts = [*PROMPTS, "two\nlines; and\ta tab"]
    rows = [["My prompts"], ["ID", " Prompt "], *([f"00{i}", p] for i, p in enumerate(prompts)), ["", ""]]
    entries = read(tmp_path, table(rows, delimiter=separator).encode(encoding), "prompts.CSV")
    expected = [(3 + i, {"id": f"00{i}", "prompt": prompt}, None) for i, prompt in enumerate(prompts)]
    assert [(e.line, e.fields, e.error) for e in entries] == expected


def test_a_table_that_is_unclear_says_why(tmp_path):
    entries = read(tmp_path, 'id,prompt\n1,one, two\n2,"a" b\n3,fine\n4,"cut\n5,lost', "p.csv")
    assert [entry.line for entry in entries] == [2, 3, 4, 5]
    assert "more cells" in entries[0].error and "up to line 3" in entries[1].error
    assert entries[2].fields == {"id": "3", "prompt": "fine"} and "up to line 6" in entries[3].error
    assert read(tmp_path, "prompt\none, two; three", "p.csv")[0].fields == {"prompt": "one, two; three"}
    with pytest.raises(ValueError, match='no column headed "prompt"'):
        read(tmp_path, "id,question\n1,Why?", "p.csv")


SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1, max_size=12)
WRITERS = {
    "p.jsonl": lambda records: "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    "p.json": lambda records: json.dumps(records, indent=1),
    "p.txt": json.dumps,
    "p.csv": lambda records: table([["id", "prompt"], *(record.values() for record in records)]),
}
DEBRIS = [
    *(bytes([mark]) for mark in b'{}[]",:;\\\n\r\t \0\xff'),
    b"prompt",
    b'{"prompt":',
    b"\xff\xfe",
    b"9" * 5000,
]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@SEEDED
@given(st.lists(WORDS.map(str.strip).filter(bool), min_size=1, max_size=4), st.sampled_from([*WRITERS]))
def test_any_prompts_come_back_as_they_were_written(scratch, prompts, name):
    records = [{"id": "7", "prompt": prompt} for prompt in prompts]
    entries = read(scratch, WRITERS[name](records), name)
    assert [(entry.fields, entry.error) for entry in entries] == [(record, None) for record in records]


@SEEDED
@given(
    st.lists(st.tuples(st.integers(0, 150), st.integers(0, 3), st.sampled_from(DEBRIS)), max_size=6),
    st.sampled_from([*WRITERS]),
)
def test_a_damaged_file_gives_entries_in_order_or_a_message_that_names_it(scratch, edits, name):
    data = bytearray(WRITERS[name]([{"id": "7", **record} for record in RECORDS]).encode())
    for place, removed, inserted in edits:
        data[place : place + removed] = inserted
    try:
        entries = read(scratch, bytes(data), name)
    except ValueError as error:
        assert str(error).startswith(str(scratch / name))
    else:
        lines = [entry.line for entry in entries]
        assert lines == sorted(lines) and 1 <= lines[0] <= lines[-1] <= len(data.splitlines())
