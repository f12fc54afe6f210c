"""vLLM's interface for asyncio, over an `LLM`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from minimoe.compat.requests import PromptType, RequestOutputKind, SamplingParams
from minimoe.llm import LLM
from minimoe.llm.results import CompletionOutput, RequestOutput, request_output


class AsyncEngineArgs(SimpleNamespace):
    """The arguments of `LLM`."""

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model=model, **options)


class AsyncLLMEngine:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._aborted: dict[str, bool] = {}  # of each open request

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(LLM(**vars(engine_args)))

    async def generate(
        self, prompt: PromptType, sampling_params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as the answer grows. `sampling_params.output_kind` says how much each holds."""
        if request_id in self._aborted:
            raise ValueError(f"the request {request_id!r} is still open")
        self._aborted[request_id] = False
        try:
            job = await asyncio.to_thread(self._llm._prompt_job, prompt, self._llm._checked(sampling_params))
            session = self._llm._session
            kind = sampling_params.output_kind
            head = None
            gathered: dict[int, CompletionOutput] = {}
            unfinished = len(job.choices)
            async with aclosing(session.async_rounds(job)) as rounds:
                async for pieces in rounds:
                    if self._aborted[request_id]:
                        return
                    for piece in pieces:
                        gathered[piece.index] = _joined(gathered.get(piece.index), piece)
                        unfinished -= piece.finished()
                    if head is None and 0 not in gathered:  # the first choice brings the prompt's scores
                        continue
                    if pieces and not (unfinished and kind is RequestOutputKind.FINAL_ONLY):
                        head = head or request_output(request_id, job, session.jobs.tokenizer, outputs=[])
                        yield replace(
                            head, outputs=[gathered[i] for i in sorted(gathered)], finished=not unfinished
                        )
                        if kind is RequestOutputKind.DELTA:
                            gathered.clear()
        finally:
            del self._aborted[request_id]

    async def abort(self, request_id: str) -> None:
        """End that request's results."""
        if request_id in self._aborted:
            self._aborted[request_id] = True

    def get_tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    def shutdown(self) -> None:
        self._llm.close()


def _joined(earlier: CompletionOutput | None, piece: CompletionOutput) -> CompletionOutput:
    if earlier is None:
        return piece
    return replace(
        piece,
        text=earlier.text + piece.text,
        token_ids=earlier.token_ids + piece.token_ids,
        logprobs=earlier.logprobs and earlier.logprobs + (piece.logprobs or []),
    )
