"""A conversation, whichever API it came by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from minimoe.text.messages import Message


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in the form that chat templates read, which is that of OpenAI's chat."""

    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template
    reasoning_effort: str | None = None
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the names that may be called; the model sees all tools
    parallel_calls: bool = True
    custom_tools: Collection[str] = ()  # the functions that stand for custom tools
    unlisted_tools: Collection[str] = ()  # names that the template does not list: messages describe them

    def listed_tools(self) -> Sequence[Message]:
        if self.unlisted_tools and self.tool_choice != "none":
            return [tool for tool in self.tools if tool["function"]["name"] not in self.unlisted_tools]
        return () if self.tool_choice == "none" else self.tools

    def callable_functions(self) -> list[Message]:
        """The functions that the reply may call. The template has checked the tools by now."""
        if self.tool_choice == "none":
            return []
        functions = [tool.get("function") or tool for tool in self.tools]
        if self.allowed_tools is not None:
            allowed = set(self.allowed_tools)
            if unknown := allowed.difference(function["name"] for function in functions):
                raise ValueError(f"tool_choice names {min(unknown)!r}, which is not among the tools")
            functions = [function for function in functions if function["name"] in allowed]
        if self.tool_choice == "required" and not functions:
            raise ValueError("tool_choice requires a call, but there are no function tools")
        return functions
