import random

import pytest

from minimoe import SamplingParams, StructuredOutputsParams
from minimoe.engine.limits import Limits
from minimoe.engine.outputs import Output
from minimoe.jobs.factory import JobFactory
from minimoe.text.replies import ReplyFormat, ReplyReader, Stops, reply_format
from minimoe.text.replies.stops import Prefix, StopMatcher
from tests.text.writing import joined, write_calls


def pieces(rng, sequence):
    cuts = sorted(rng.choices(range(len(sequence) + 1), k=rng.randint(0, len(sequence) + 1)))
    return [sequence[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def cut_at_stop(text, stops):
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(complete, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_any_text_in_any_pieces_stops_at_the_same_place_and_holds_back_no_more_than_it_must():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abé", k=rng.randint(0, 20)))
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 6))) for _ in range(rng.randint(0, 6))]
        matcher, seen, sent = StopMatcher(Prefix(stops)), "", ""
        for piece in pieces(rng, text):
            seen += piece
            sent += matcher.push(piece)
            if matcher.matched is None:
                open_ends = [i for i in range(len(seen)) if any(s.startswith(seen[i:]) for s in stops)]
                assert sent == seen[: min(open_ends, default=len(seen))]
        assert (sent + matcher.flush(), matcher.matched) == cut_at_stop(text, stops)


def test_the_start_of_a_stop_string_arrives_at_the_end():
    matcher = StopMatcher(Prefix(["abc"]))
    assert [matcher.push("a"), matcher.push("b"), matcher.flush()] == ["", "", "ab"]


def test_near_misses_build_only_the_states_that_the_text_reaches(monkeypatch):
    built, build = [], Prefix.__init__
    monkeypatch.setattr(Prefix, "__init__", lambda *args: built.append(build(*args)))
    start = Prefix(["a" * 999 + chr(0x100 + i) for i in range(256)])
    for _ in range(3):  # as a request's choices do
        assert len(StopMatcher(start).push("a" * 5000)) == 5000 - 999
    assert len(built) == 1000


def read(tokenizer, reply, form=reply_format, binds_calls=False, **fields):
    params = SamplingParams(**fields)
    parser = form(tokenizer).parser([], params, {"f": {}})
    reader, found = ReplyReader(parser, Stops(tokenizer, params, binds_calls)), []
    for token in tokenizer.encode(reply, False):
        found += reader.feed(token)
        if reader.stop_reason is not None:
            return joined(found), reader.stop_reason
    return joined(found + reader.flush()), reader.stop_reason


@pytest.mark.parametrize("form", [ReplyFormat, reply_format])
@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user", "\n<|im_start|>", "user"])
def test_a_stop_string_may_spell_a_special_token(tokenizers, form, stop, include):
    reply = "Hi\n<|im_start|>user and more"
    text = ("Hi" if stop[0] == "\n" else "Hi\n") + stop * include
    found = read(tokenizers["qwen"], reply, form, stop=stop, include_stop_str_in_output=include)
    assert found == ([("content", text)], stop)


def test_a_special_token_that_stops_nothing_is_still_skipped(tokenizers):
    assert read(tokenizers["qwen"], "a<|im_start|>b", stop="<|im_start|>user") == ([("content", "ab")], None)
    assert read(tokenizers["qwen"], "xa<|im_start|>b", stop="ab") == ([("content", "x")], "ab")


def test_only_a_control_token_stops_the_reasoning(tokenizers):
    found = read(tokenizers["qwen"], "<think>ab</think>c", stop=["a", "</think>"])
    assert found == ([("reasoning", "ab")], "</think>")


@pytest.mark.parametrize(("include", "text"), [(False, "So"), (True, "So:")])
def test_a_stop_token_of_the_answer_does_not_cut_a_call(tokenizers, include, text):
    tokenizer = tokenizers["qwen"]
    [colon] = tokenizer.encode(":", False)
    reply = write_calls("qwen", ("f", {"a": 1})) + "So: no"
    found = read(
        tokenizer, reply, binds_calls=True, stop_token_ids=[colon], include_stop_str_in_output=include
    )
    assert found == ([("call", "f"), ("arguments", '{"a": 1}'), ("content", text)], colon)


def test_an_ordinary_stop_token_does_not_cut_json(tokenizers):
    tokenizer, form = tokenizers["qwen"], StructuredOutputsParams(json_object=True)
    stop_ids = tokenizer.encode(",}<|im_start|>", False)
    params = SamplingParams(structured_outputs=form, stop_token_ids=stop_ids)
    job = JobFactory(tokenizer, Limits(272, 100)).from_prompts(["Hi"], params)
    assert job.params.stop_token_ids == (stop_ids[-1],)
    job.choices[0].add(Output(0, tokenizer.encode('{"a": 1, "b": 2}', False), "stop"))
    assert joined(job.choices[0].pieces) == [("content", '{"a": 1, "b": 2}')]
