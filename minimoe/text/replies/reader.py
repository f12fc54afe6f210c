"""A parser's pieces, cut where the request asks to stop."""

from functools import cache

from minimoe.engine.params import SamplingParams
from minimoe.text.replies.plain import Kind, Parser, Piece
from minimoe.text.replies.stops import Prefix, StopMatcher
from minimoe.text.tokenizer import Tokenizer


class Stops:
    """Where a request's replies stop. Its choices share one."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, binds_calls: bool = False) -> None:
        self.params = params
        self.token_bytes = tokenizer.token_bytes
        # An ordinary stop token may not cut JSON that masks enforce, so the engine is not told of it. Then
        # it only ends an answer that is not JSON.
        form = params.structured_outputs
        is_json = form is not None and (form.json is not None or form.json_object)
        ids = params.stop_token_ids or ()
        ordinary = frozenset(ids).difference(tokenizer.control_ids.values()) if is_json or binds_calls else ()
        self.engine_ids = tuple(token for token in ids if token not in ordinary) if ordinary else ids
        self.answer_ids = () if is_json else ordinary
        strings = params.stop or ()
        self.start = Prefix(strings) if strings else None
        self.tags = {tokenizer.control_ids[stop]: stop for stop in strings if stop in tokenizer.control_ids}
        self.skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()

        @cache
        def skipped_text(token: int) -> str:
            """What a skipped token spells, if that is part of a stop string."""
            text = tokenizer.token_bytes(token).decode()
            return text if any(text in stop for stop in strings) else ""

        self.skipped_text = skipped_text


class ReplyReader:
    """Seeks stop strings after `min_tokens`: in the answer alone, unless one spells a control token."""

    def __init__(self, parser: Parser, stops: Stops) -> None:
        self.parser = parser
        self._stops = stops
        self._include_stop = stops.params.include_stop_str_in_output
        self._matcher = StopMatcher(stops.start, self._include_stop) if stops.start else None
        self._unstoppable = stops.params.min_tokens  # how many more tokens no stop string may cut
        self.stop_reason: str | int | None = None  # once set, no more pieces come out

    def feed(self, token: int) -> list[Piece]:
        """The pieces that this token settles."""
        self._unstoppable -= 1
        if self._unstoppable >= 0:
            return self.parser.feed(token)
        stops = self._stops
        if token in stops.tags or (token in stops.answer_ids and self.parser.in_answer):
            return self._stop_at(token)
        pieces = self.parser.feed(token)
        if self._matcher is None:
            return pieces
        pieces = self._cut(pieces, self._matcher)
        if token in stops.skipped and not self.parser.reasoning:
            pieces += _content(self._matcher.push(stops.skipped_text(token), shown=False))
        self.stop_reason = self._matcher.matched
        return pieces

    def flush(self) -> list[Piece]:
        """What was held back, once the reply has ended."""
        pieces = self.parser.flush()
        if self._matcher and self._unstoppable < 0:
            pieces = self._cut(pieces, self._matcher) + _content(self._matcher.flush())
            self.stop_reason = self._matcher.matched
        return pieces

    def _stop_at(self, token: int) -> list[Piece]:
        kind: Kind = "reasoning" if self.parser.reasoning else "content"
        pieces = self.flush()
        if self.stop_reason is None:
            self.stop_reason = self._stops.tags.get(token, token)
            if self._include_stop and (text := self._stops.token_bytes(token).decode(errors="replace")):
                pieces.append((kind, text))
        return pieces

    def _cut(self, pieces: list[Piece], matcher: StopMatcher) -> list[Piece]:
        """No stop string spans a call or a thought."""
        kept = []
        for kind, text in pieces:
            if matcher.matched is not None:
                break
            if kind == "content":
                kept += _content(matcher.push(text))
            else:
                kept += [*_content(matcher.flush()), (kind, text)]
        return kept


def _content(text: str) -> list[Piece]:
    return [("content", text)] if text else []
