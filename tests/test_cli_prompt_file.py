import json

import pytest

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
    first, rest = read(tmp_path, '["a", b", "c"]')  # quotes no longer tell where a string starts
    assert first.fields == {"prompt": "a"}
    assert rest.error.endswith("nothing was read from line 1, column 7 to the end of the file")


@pytest.mark.parametrize("content", [b"", b"\r\n", b"[]", b"PK\3\4\0\0", "ab".encode("utf-16")[:-1]])
def test_a_file_without_prompts_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match=r"prompts\.json (holds no prompts|is not text)"):
        read(tmp_path, content, "prompts.json")
