"""A request that the engine will accept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from minimoe.engine.outputs import Constraint
from minimoe.engine.params import SamplingParams
from minimoe.jobs.choice import Choice, Prompt

if TYPE_CHECKING:
    from minimoe.engine.engine import Engine
    from minimoe.text.grammar import GrammarConstraint


class Submit(NamedTuple):
    """The engine's part of a job, as plain data. Choice `i` has the request id `first_id + i`."""

    first_id: int
    prompts: list[Sequence[int]]
    params: SamplingParams
    later_params: SamplingParams  # of all choices but a prompt's first, which scores the prompt for them
    grammar: str | None
    client: int  # the engine takes turns between clients

    @property
    def request_ids(self) -> range:
        return range(self.first_id, self.first_id + len(self.prompts) * self.params.n)

    def add_to(self, engine: "Engine", request_id: int, constraint: Constraint | None) -> None:
        prompt, choice = divmod(request_id - self.first_id, self.params.n)
        ids = self.prompts[prompt]
        params = self.later_params if choice else self.params
        engine.add(request_id, ids, params, choice=choice, constraint=constraint, client=self.client)


@dataclass(slots=True)
class Job:
    """`params.n` choices for each prompt, in the order of the prompts."""

    prompts: list[Prompt]
    params: SamplingParams
    choices: list[Choice]
    finds_calls: bool
    build_grammar: Callable[[], str] | None = None  # may take seconds, and raise `ValueError`
    constraint: "GrammarConstraint | None" = None  # that grammar compiled, if the engine is in this process

    def submit(self, first_id: int, client: int, grammar: str | None = None) -> Submit:
        later = replace(self.params, prompt_logprobs=None) if self.shares_scores else self.params
        return Submit(first_id, [prompt.ids for prompt in self.prompts], self.params, later, grammar, client)

    def token_counts(self) -> tuple[int, int, int, int]:
        """Prompt, cached, generated and reasoning tokens. A prompt counts once, whatever `n` is."""
        return (
            sum(len(prompt.ids) for prompt in self.prompts),
            sum(prompt.cached_tokens for prompt in self.prompts),
            sum(choice.generated for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    @property
    def shares_scores(self) -> bool:
        return self.params.n > 1 and self.params.prompt_logprobs is not None
