"""A parser's pieces, cut at a stop string."""

from minimoe.engine.params import SamplingParams
from minimoe.text.detokenizer import StopMatcher
from minimoe.text.replies.plain import Parser, Piece


class ReplyReader:
    """Seeks stop strings in the answer alone, after `min_tokens`. None spans a call or a thought."""

    def __init__(self, parser: Parser, params: SamplingParams) -> None:
        self.parser = parser
        self._stops = StopMatcher(params.stop) if params.stop else None
        self._unstoppable = params.min_tokens  # how many more tokens no stop string may cut
        self.stop_string: str | None = None  # once set, no more pieces come out

    def feed(self, token: int) -> list[Piece]:
        """The pieces that this token settles."""
        self._unstoppable -= 1
        pieces = self.parser.feed(token)
        return self._cut(pieces, self._stops) if self._stops and self._unstoppable < 0 else pieces

    def flush(self) -> list[Piece]:
        """What was held back, once the reply has ended."""
        pieces = self.parser.flush()
        if self._stops and self._unstoppable < 0:
            return self._cut(pieces, self._stops) + _content(self._stops.flush())
        return pieces

    def _cut(self, pieces: list[Piece], stops: StopMatcher) -> list[Piece]:
        kept = []
        for kind, text in pieces:
            if stops.matched is not None:
                break
            kept += (
                _content(stops.push(text)) if kind == "content" else [*_content(stops.flush()), (kind, text)]
            )
        self.stop_string = stops.matched
        return kept


def _content(text: str) -> list[Piece]:
    return [("content", text)] if text else []
