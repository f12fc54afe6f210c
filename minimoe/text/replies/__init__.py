"""Reasoning, answer and tool calls, told apart in a model's reply."""

from minimoe.text.replies.harmony import HarmonyFormat
from minimoe.text.replies.plain import Kind, Parser, Piece, ReplyFormat
from minimoe.text.replies.reader import ReplyReader, Stops
from minimoe.text.replies.tagged import TaggedFormat
from minimoe.text.tokenizer import Tokenizer

__all__ = ["Kind", "Parser", "Piece", "ReplyFormat", "ReplyReader", "Stops", "reply_format"]


def reply_format(tokenizer: Tokenizer) -> ReplyFormat:
    """How this model writes a chat reply, judged by its vocabulary and its template."""
    if all(tokenizer.token_id(token) is not None for token in HarmonyFormat.TOKENS):
        return HarmonyFormat(tokenizer)
    return TaggedFormat(tokenizer)
