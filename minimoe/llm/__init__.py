"""`LLM`: the Python API."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from minimoe.engine.options import EngineOptions
from minimoe.engine.params import SamplingParams
from minimoe.jobs.chat import Chat
from minimoe.jobs.job import Job
from minimoe.llm.results import CompletionOutput, RequestOutput
from minimoe.llm.session import Session
from minimoe.text.messages import Message

__all__ = ["LLM"]

Prompt = str | Mapping[str, Any]


class LLM:
    """A model, loaded in this process from a Hub name or a folder. Threads may share one.

    An option left at None is chosen for you. A bad request raises `ValueError` before any of its batch
    is queued, and the engine goes on working. Under torchrun, with a `tensor_parallel_size`, only rank 0
    returns from the constructor: the others work for it, and exit when it is closed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tensor_parallel_size: int = 1,
        device: str | None = None,
        dtype: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        fp8_activations: bool = False,
        skip_tokenizer_init: bool = False,
    ) -> None:
        options = EngineOptions(
            device=None if device is None else str(device),
            dtype=None if dtype is None else str(dtype).removeprefix("torch."),
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_tokens=kv_cache_tokens,
            enable_prefix_caching=enable_prefix_caching,
            tensor_parallel_size=tensor_parallel_size,
            fp8_activations=fp8_activations,
        )
        self._session = Session(os.fspath(model), options, with_tokenizer=not skip_tokenizer_init)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, or `{"prompt_token_ids": [...]}`."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._run(self._prompt_job, batch, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them. Messages and tools are in OpenAI's form."""
        job = partial(self._chat_job, tools, chat_template_kwargs)
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(job, messages if several else [messages], sampling_params, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yield the answer to one prompt or conversation, piece by piece. Leaving early aborts it."""
        params = self._checked(sampling_params)
        if params.prompt_logprobs is not None:
            raise ValueError("a stream has no place for prompt_logprobs: use generate or chat")
        if isinstance(prompt, list | tuple):
            job = self._chat_job(tools, chat_template_kwargs, prompt, params)
        elif tools or chat_template_kwargs:
            raise ValueError("tools and chat_template_kwargs need a list of messages, not a raw prompt")
        else:
            job = self._prompt_job(prompt, params)
        return self._session.stream(self._session.compiled(job))

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings in the checkpoint's `generation_config.json`, which apply when a call gives none."""
        return SamplingParams(**self._session.defaults)

    def close(self) -> None:
        """Free the model and its cache now."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self, make: Callable[[Any, SamplingParams], Job], batch: Sequence[Any], sampling: Any, progress: bool
    ) -> list[RequestOutput]:
        if not isinstance(sampling, list | tuple):
            sampling = [self._checked(sampling)] * len(batch)
        elif len(sampling) != len(batch):
            raise ValueError(f"there are {len(batch)} prompts but {len(sampling)} SamplingParams")
        jobs: list[Job] = []
        try:
            for prompt, params in zip(batch, sampling, strict=True):
                jobs.append(self._session.compiled(make(prompt, self._checked(params))))
        except ValueError as error:
            if len(batch) > 1:
                error.args = (f"prompt {len(jobs)}: {error}",)
            raise
        return list(self._session.run(jobs, progress))

    def _chat_job(self, tools: Any, variables: Any, messages: Any, params: SamplingParams) -> Job:
        return self._session.jobs.from_chat(Chat(messages, tools or (), variables or {}), params)

    def _prompt_job(self, prompt: object, params: SamplingParams) -> Job:
        if isinstance(prompt, Mapping) and len(prompt) == 1:
            if (ids := prompt.get("prompt_token_ids")) is not None:
                ids = ids.tolist() if hasattr(ids, "tolist") else ids
                if not isinstance(ids, list | tuple | range):
                    raise ValueError(f"prompt_token_ids must be a list of integers, not {type(ids).__name__}")
                return self._session.jobs.from_prompts([list(ids)], params)
            prompt = prompt.get("prompt", prompt)
        if not isinstance(prompt, str):
            raise ValueError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}')
        return self._session.jobs.from_prompts([prompt], params)

    def _checked(self, params: Any) -> SamplingParams:
        if params is None:
            return self.get_default_sampling_params()
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
        return params
