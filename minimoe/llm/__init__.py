"""`LLM`: the Python API."""

import asyncio
import copy
import itertools
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

from minimoe.compat.options import screen, translate
from minimoe.compat.requests import PromptType, SamplingParams, is_token_ids, read_prompt
from minimoe.engine import params as core
from minimoe.jobs.chat import Chat
from minimoe.jobs.factory import JobFactory
from minimoe.jobs.job import Job
from minimoe.jobs.source import read_template
from minimoe.llm.results import CompletionOutput, RequestOutput, Taker, request_output
from minimoe.llm.session import Session, show_notes
from minimoe.text.messages import Message

__all__ = ["LLM"]

_Settings = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded in this process from a Hub name or a folder. Threads may share one.

    An option left at None is chosen for you, and `options` takes the rest of docs/vllm.md. A bad request
    raises `ValueError` at once. None of its batch goes on, and the engine stays usable. Under torchrun,
    only rank 0 returns from the constructor: the others work for it, and exit when it is closed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tensor_parallel_size: int = 1,
        device: str | None = None,
        dtype: str | None = None,
        max_model_len: int | str | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: str = "auto",
        enable_prefix_caching: bool = True,
        enable_host_experts: bool = True,
        fp8_activations: bool = False,
        batch_invariant: bool = False,
        speculative_config: Mapping[str, Any] | None = None,
        logprobs_mode: str = "raw_logprobs",
        enable_return_routed_experts: bool = False,
        seed: int | None = None,
        enforce_eager: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        skip_tokenizer_init: bool = False,
        **options: Any,
    ) -> None:
        given = locals() | options
        del given["self"], given["options"], given["skip_tokenizer_init"]
        show_notes()
        self._model = os.fspath(model)
        self._result_ids = itertools.count()
        self._session = Session(*translate(given), with_tokenizer=not skip_tokenizer_init)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: _Settings = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, a list of token ids, or `{"prompt_token_ids": [...]}`."""
        screen(options)
        batch = [prompts] if isinstance(prompts, str | Mapping) or is_token_ids(prompts) else list(prompts)
        return self._run(self._prompt_job, batch, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Settings = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them. Messages and tools are in OpenAI's form."""
        screen(options)
        jobs = self._session.jobs
        if chat_template is not None:
            tokenizer = jobs.tokenizer_for("a chat").with_template(read_template(chat_template))
            jobs = JobFactory(tokenizer, jobs.limits, jobs.template_defaults)
        variables = {"continue_final_message": True} if continue_final_message else {}
        if add_generation_prompt is not None:
            variables["add_generation_prompt"] = add_generation_prompt
        job = partial(self._chat_job, jobs, tools, {**variables, **(chat_template_kwargs or {})})
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(job, messages if several else [messages], sampling_params, use_tqdm)

    def stream(
        self,
        prompt: PromptType | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yield the answer to one prompt or conversation, piece by piece. Leaving early aborts it."""
        return self._session.stream(self._stream_job(prompt, sampling_params, tools, chat_template_kwargs))

    async def astream(
        self,
        prompt: PromptType | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        """`stream` for asyncio: the work is done on other threads, and cancelling aborts it."""
        job = await asyncio.to_thread(self._stream_job, prompt, sampling_params, tools, chat_template_kwargs)
        async with aclosing(self._session.async_rounds(job)) as rounds:
            async for pieces in rounds:
                for piece in pieces:
                    yield piece

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings in the checkpoint's `generation_config.json`, which apply when a call gives none."""
        return SamplingParams(**self._session.defaults)

    def get_tokenizer(self) -> Any:
        """The tokenizer, as transformers has it. It is a copy, so its settings do not reach the engine."""
        return self._lent_tokenizer

    @cached_property
    def _lent_tokenizer(self) -> Any:
        tokenizer = self._session.jobs.tokenizer_for("get_tokenizer")
        lent = copy.deepcopy(tokenizer.pretrained)
        lent.chat_template = tokenizer.template.source or None
        return lent

    @property
    def llm_engine(self) -> SimpleNamespace:
        """Where vLLM's programs look up the context limit: `llm_engine.model_config.max_model_len`."""
        config = SimpleNamespace(model=self._model, max_model_len=self._session.jobs.limits.max_model_len)
        return SimpleNamespace(model_config=config, is_sleeping=self.is_sleeping)

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prefixes."""
        with self._session.engine() as engine:
            engine.reset_prefix_cache()
        return True

    def load_weights(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Overwrite all or some weights, given by transformers' names or a checkpoint's, on any device.

        A bad tensor raises `ValueError`. If others were written by then, no request runs until they are
        loaded again. See docs/training.md.
        """
        with self._session.engine() as engine:
            engine.training.load_weights(named_tensors)

    def sleep(self, level: int = 1) -> None:
        """Free the GPU's memory. Level 1 keeps the weights on the host, and level 2 drops them."""
        with self._session.engine() as engine:
            engine.training.sleep(level)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take the memory back: for "weights", for "kv_cache", or by default for both."""
        with self._session.engine() as engine:
            engine.training.wake_up(tags)

    def is_sleeping(self) -> bool:
        """Whether any part has yet to wake."""
        with self._session.engine() as engine:
            return bool(engine.training.asleep)

    def close(self) -> None:
        """Free the model and its cache now."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self, make: Callable[..., Job], batch: Sequence[Any], sampling: Any, progress: bool
    ) -> list[RequestOutput]:
        shared = None if isinstance(sampling, list | tuple) else self._checked(sampling)
        if shared is None and len(sampling) != len(batch):
            raise ValueError(f"there are {len(batch)} prompts but {len(sampling)} SamplingParams")
        tokenizer = self._session.jobs.tokenizer
        takers: list[list[Taker]] = []

        def job_at(index: int) -> Job:
            try:
                job = make(batch[index], shared or self._checked(sampling[index]))
            except ValueError as error:
                if len(batch) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
            takers.append([Taker(choice, tokenizer) for choice in job.choices])
            return job

        with closing(self._session.run(map(job_at, range(len(batch))), progress)) as done:
            return [
                request_output(str(next(self._result_ids)), job, tokenizer, [taker.take() for taker in own])
                for job, own in zip(done, takers, strict=True)
            ]

    def _stream_job(self, prompt: Any, sampling: Any, tools: Any, variables: Any) -> Job:
        params = self._checked(sampling)
        if params.prompt_logprobs is not None:
            raise ValueError("a stream has no place for prompt_logprobs: use generate or chat")
        if isinstance(prompt, list | tuple) and not is_token_ids(prompt):
            return self._chat_job(self._session.jobs, tools, variables or {}, prompt, params)
        if tools or variables:
            raise ValueError("tools and chat_template_kwargs need a list of messages, not a raw prompt")
        return self._prompt_job(prompt, params)

    def _chat_job(self, jobs: JobFactory, tools: Any, variables: Any, messages: Any, params: Any) -> Job:
        job = self._session.offline_job(
            partial(jobs.from_chat, Chat(messages, tools or (), variables)), params
        )
        [prompt] = job.prompts
        prompt.text = jobs.tokenizer_for("a chat").decode(prompt.ids, skip_special_tokens=False)
        return job

    def _prompt_job(self, prompt: object, params: core.SamplingParams) -> Job:
        content, extras = read_prompt(prompt)
        if "cache_salt" in extras:
            params = replace(params, cache_salt=extras["cache_salt"])
        job = self._session.offline_job(partial(self._session.jobs.from_prompts, [content]), params)
        job.prompts[0].text = content if isinstance(content, str) else extras.get("prompt")
        return job

    def _checked(self, params: Any) -> core.SamplingParams:
        if params is None:
            return self.get_default_sampling_params()
        if not isinstance(params, core.SamplingParams):
            raise ValueError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
        return params.clone()
