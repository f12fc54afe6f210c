"""One sequence of a request: its tokens, turned into pieces of a reply."""

from collections.abc import Collection

from minimoe.engine.outputs import Output, TokenLogprobs
from minimoe.server.jobs import Job
from minimoe.text.replies import Piece, ReplyReader


class Choice:
    """Its pieces, ids and logprobs gather until they are sent, so a slow client gets larger chunks."""

    def __init__(self, job: Job, index: int, end_ids: Collection[int], arrived: float) -> None:
        params = job.params
        self.index = index
        self.prompt_ids = job.prompts[index // params.n]
        self.pieces: list[Piece] = []
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        self.finish_reason: str | None = None
        self.generated = self.reasoning_tokens = self.cached_tokens = self.calls = 0
        self.last_time = arrived  # of its latest token
        self._job, self._end_ids = job, end_ids
        parser = job.form.parser(self.prompt_ids, job.tools, params.skip_special_tokens)
        self._reader = ReplyReader(parser, params)

    def clear(self) -> None:
        self.pieces, self.token_ids, self.logprobs, self.prompt_logprobs = [], [], [], None

    def add(self, output: Output) -> None:
        if not self.generated:
            self.cached_tokens, self.prompt_logprobs = output.num_cached_tokens, output.prompt_logprobs
        for i, token in enumerate(output.token_ids):
            self.generated += 1
            self.token_ids.append(token)
            if output.logprobs:
                self.logprobs.append(output.logprobs[i])
            ends = output.finish_reason == "stop" and token in self._end_ids
            if self._job.params.detokenize and not ends:
                self._gather(self._reader.feed(token))
                self.reasoning_tokens += self._reader.parser.reasoning
                if self.finish_reason:
                    return
        if output.finish_reason:
            self._gather(self._reader.flush())
            if not self.finish_reason:
                self._finish(output.finish_reason)

    def _gather(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece[0] == "call":
                if self.calls and not self._job.parallel_calls:
                    return self._finish("stop")
                self.calls += 1
            self.pieces.append(piece)
        if self._reader.stop_string is not None:
            self._finish("stop")

    def _finish(self, reason: str) -> None:
        self.finish_reason = "tool_calls" if reason == "stop" and self.calls else reason
