"""A chat template, and what it takes for every message to reach the prompt as text.

Templates skip what they do not expect, without a word. Whatever one would lose is moved to where
it is read, or refused.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from minimoe.text.messages import (
    REASONING_KEYS,
    ROLES,
    Turn,
    check_unicode,
    map_text,
    read_messages,
    read_tools,
)
from minimoe.text.prompts.families import family_of
from minimoe.text.syntaxes import THOUGHTS, call_syntax

# The prompt is tokenised in parts, which end at this character. It is put inside each control token that a
# message spells. As half of a surrogate pair it is in no valid text, so nobody can send it.
CUT = "\udc00"
# The arguments of `apply_chat_template` that shape the prompt. Its others are not the caller's to set.
_PROMPT_OPTIONS = {"documents", "add_generation_prompt", "continue_final_message", "sanitize_control_tokens"}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_SLICE = 1 << 16  # characters that are searched at once, while no other thread can run
_LONGEST_TOKEN = 1024  # characters
_LONGEST_REASON = 300  # characters: an error may quote the whole prompt


class ChatTemplate:
    def __init__(self, pretrained: Any, source: str, file: Path | None = None) -> None:
        self.source = source  # empty if the model has no template
        self.syntax = call_syntax(source)
        self._added = {token.content: token.special for token in pretrained.added_tokens_decoder.values()}
        self.thought = next((t for t in THOUGHTS if {t.opening, t.closing} <= self._added.keys()), None)
        self._name = f"the chat template in {file}" if file else "the given chat template"
        self._family = family_of(source, self.syntax)
        self._pretrained = pretrained
        self._roles = set(re.findall(r"""role\W{0,4}== *['"](\w+)""", source))  # that it names
        self._shown: set[tuple[str, bool, str]] = set()  # the pairs of turns whose second is known to show
        arguments = inspect.signature(pretrained.apply_chat_template).parameters.keys()
        self._reserved = (arguments | {"messages"}) - _PROMPT_OPTIONS

    def render(self, messages: Any, tools: Any, answer_schema: Any, variables: Mapping[str, Any]) -> str:
        """The prompt's text, which may hold `CUT`. Bad input raises `ValueError`."""
        if not self.source:
            raise ValueError("this model has no chat template: give it a raw prompt instead of messages")
        if reserved := sorted(self._reserved.intersection(variables)):
            raise ValueError(f"{reserved[0]!r} cannot be set as a variable of the chat template")
        options = dict(variables)
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        sanitize = options.pop("sanitize_control_tokens", None) is not False
        escape = partial(_escape, self._control_tokens) if sanitize else check_unicode
        escape_reply = partial(_escape, self._control_tokens_of_replies) if sanitize else check_unicode
        turns = []
        try:
            for turn in read_messages(messages, self._roles.union(ROLES)):
                content = (escape_reply if turn["role"] == "assistant" else escape)(turn.pop("content"))
                turns.append({**map_text(turn, escape), "content": content})
            functions, options, answer_schema = map_text([read_tools(tools), options, answer_schema], escape)
        except RecursionError:
            raise ValueError("a message or a tool is nested too deeply") from None
        turns = self._family.fit(self._fit_roles(turns), functions)
        text = self._continue(turns, functions, options) or self._apply(turns, functions, options)
        self._check_shown(turns, options)
        return self._family.finish(text, answer_schema)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        return self._find_control_tokens(but=())

    @cached_property
    def _control_tokens_of_replies(self) -> re.Pattern[str]:
        """An assistant's turn keeps the tags of its reasoning and calls: templates look for them there."""
        thought = {self.thought.opening, self.thought.closing} if self.thought else set()
        return self._find_control_tokens(but=thought.union(self.syntax.tags if self.syntax else ()))

    def _find_control_tokens(self, but: Collection[str]) -> re.Pattern[str]:
        """Matches the first character of a special token, or of a tag that the template writes."""
        tokens = [
            token
            for token, special in self._added.items()
            if special or (token in self.source and not re.match(r"[\w\s]", token))
        ]
        starts = _by_first_character(token for token in tokens if len(token) > 1 and token not in but)
        return re.compile("|".join(f"{first}(?={_any_of(rests)})" for first, rests in starts) or "(?!)")

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        """Instructions stay where they are: moved to the top, they would spoil the prefix cache."""
        for turn in turns:
            if turn["role"] == "developer" and "developer" not in self._roles:
                turn["role"] = "system"
            if turn["role"] == "tool" and "tool" not in self._roles and "tool_response" in self._roles:
                turn["role"] = "tool_response"  # Granite 3.0's word
        if not any(map(_instructs, turns[1:])) or self._takes_late_instructions:
            return turns
        leading = [turn["content"] for turn in takewhile(_instructs, turns)]
        fitted = [{"role": "system", "content": "\n\n".join(leading)}] if leading else []
        for turn in turns[len(leading) :]:
            fitted.append(self._family.late_instruction(turn["content"]) if _instructs(turn) else turn)
        return fitted

    @cached_property
    def _takes_late_instructions(self) -> bool:
        places = self._places(
            [{"role": role} for role in ("system", "user", "assistant", "system", "user")], {}
        )
        return places == [0, 1, 2, 3, 4]

    def _check_shown(self, turns: list[Turn], options: Mapping[str, Any]) -> None:
        """Whether a turn is shown depends on its role and the turn before, so each pair is tried once."""
        pairs = {
            i: (before["role"], "tool_calls" in before, turn["role"])
            for i, (before, turn) in enumerate(pairwise([{"role": ""}, *turns]))
            if turn["content"] and "tool_calls" not in turn  # gpt-oss drops those as old reasoning
        }
        if self._shown.issuperset(pairs.values()) or (places := self._places(turns, options)) is None:
            return
        if lost := pairs.keys() - places:
            before, _, role = pairs[min(lost)]
            where = f"after one of the role {before!r}" if before else "at the start"
            raise ValueError(f"{self._name} has no place for a message of the role {role!r} {where}")
        self._shown.update(pairs.values())

    def _places(self, turns: list[Turn], options: Mapping[str, Any]) -> list[int] | None:
        """The turns that the template prints, by number and in its order. None if it refuses them."""
        stand_ins = [turn | {"content": f"turn-{i}-shown"} for i, turn in enumerate(turns)]
        try:
            text = self._apply(stand_ins, [], {**options, "continue_final_message": False})
        except ValueError:
            return None
        return list(dict.fromkeys(map(int, re.findall(r"turn-(\d+)-shown", text))))

    def _continue(self, turns: list[Turn], tools: list[Turn], options: Mapping[str, Any]) -> str | None:
        """The prompt that ends inside the last message, if that is asked for."""
        if not options.get("continue_final_message"):
            return None
        begun = turns[-1]["content"]
        thought = self.thought if turns[-1]["role"] == "assistant" else None
        if thought and (begun.lstrip().startswith(thought.opening) or thought.closing in begun):
            # Templates would close such a thought or drop it, so it goes after the prompt for a new turn.
            fresh = {
                **options,
                **_THINKING_ON,
                "continue_final_message": False,
                "add_generation_prompt": True,
            }
            text = self._apply(turns[:-1], tools, fresh)
            opening = thought.opening + thought.label
            if text.rstrip().endswith(opening):
                text = text.rstrip().removesuffix(opening)
            return text + (begun.lstrip() if thought.opening in begun else f"{opening}\n{begun}")
        text = self._apply(turns, tools, options)
        if begun.strip() and options["continue_final_message"] not in REASONING_KEYS:
            return text.rstrip() + begun[len(begun.rstrip()) :]  # some templates trim a message
        return text

    def _apply(self, turns: list[Turn], tools: list[Turn], options: Mapping[str, Any]) -> str:
        apply = partial(
            self._pretrained.apply_chat_template, chat_template=self._family.source, tokenize=False
        )
        try:
            try:
                return apply(turns, tools or None, **options)
            except TypeError:  # DeepSeek's templates join a call's arguments to a string
                return apply([_with_spelled_arguments(turn) for turn in turns], tools or None, **options)
        except TemplateSyntaxError as error:
            raise ValueError(
                f"{self._name} is damaged or cut off, at line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error)[:_LONGEST_REASON].encode(errors="ignore").decode()
            raise ValueError(f"the model's chat template refused the messages: {reason}") from error


def _instructs(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def _with_spelled_arguments(turn: Turn) -> Turn:
    for call in turn.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return turn


def _escape(control_tokens: re.Pattern[str], text: str) -> str:
    check_unicode(text)
    cuts = []
    for start in range(0, len(text), _SLICE):
        matches = control_tokens.finditer(text, start, start + _SLICE + _LONGEST_TOKEN)
        cuts += [match.end() for match in matches if match.start() < start + _SLICE]
    return CUT.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)])) if cuts else text


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, so that a thousand tokens cost no more to find than one."""
    if "" in words:
        return ""
    return "(?:" + "|".join(first + _any_of(rests) for first, rests in _by_first_character(words)) + ")"


def _by_first_character(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(words), lambda word: word[0])
    return [(re.escape(first), [word[1:] for word in group]) for first, group in groups]
