"""The most that one server takes. Each bound is far above real use."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 120  # to send one body
HELD_BYTES = 1 << 30  # of all the bodies that are arriving or waiting to be tokenised
NESTING = 64  # levels of JSON
CHOICES = 128  # n
SEQUENCES = 2048  # prompts times n, in one request
STOP_STRINGS = 256
STOP_LENGTH = 1024  # characters
TOOLS = 1024
BAD_WORDS = 1024
BAD_WORD_LENGTH = 128  # characters
ALLOWED_TOKENS = 1 << 20  # more than any vocabulary
SALT_LENGTH = 1024  # characters
OPEN_SEQUENCES = 16384  # running and queued
UNREAD_TOKENS = 4096  # of one streamed choice, beyond what the socket holds
REPLY_ENTRIES = 1 << 23  # tokens and logprobs, in a reply that is not streamed
