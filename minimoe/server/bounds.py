"""The most that one server takes. Each bound is far above real use."""

# A connection
CONNECTIONS = 32768
HEAD_BYTES = 64 << 10  # a request's line and headers
HEAD_SECONDS = 30  # to send them
IDLE_SECONDS = 75  # between requests: longer than clients keep a connection, so that they close first
UNREAD_SECONDS = 120  # with a full socket
PIPELINED = 64  # requests that wait behind another on one connection

# A body. These also bound the free JSON in it: messages, tools, schemas, and fields that are ignored.
BODY_BYTES = 16 << 20
BODY_SECONDS = 120  # to send one
NESTING = 64  # levels
CONTAINERS = 1 << 18  # objects and arrays
STRINGS = 3 << 17  # keys too, which parse slowest: room for a bias on all of the largest vocabulary
VALUES = 1 << 22

# A field
NAME_LENGTH = 1024  # characters of any string that is not text for the model
ITEMS = 32768  # of any other list or map: messages, their parts, documents
TOKEN_IDS = 1 << 19  # of a list or map that picks from the vocabulary: twice the largest one
CHOICES = 128  # n
STOP_STRINGS = 256
TOOLS = 1024
BAD_WORDS = 1024
BAD_WORD_LENGTH = 128  # characters

# A request
SEQUENCES = 2048  # prompts times n
PROMPT_TOKENS = 1 << 22  # of all its prompts
TOKENIZED = 1 << 20  # tokens from /tokenize or to /detokenize, unless the context is longer
TOKENIZED_LENGTH = 4 << 20  # characters of a prompt for /tokenize
DECODED_BYTES = 64 << 20  # of the text that /detokenize or echo gives back
REPLY_ENTRIES = 1 << 23  # tokens and logprobs, in a reply that is not streamed or about the prompts
ROUTED_EXPERTS = 1 << 28  # expert ids in a reply, if the server reports them
UNREAD_BYTES = 32 << 20  # of memory, for what a stream has not sent because the socket is full

# All requests together
OPEN_SEQUENCES = 16384  # running and queued
ARRIVING_BYTES = 1 << 30  # of the bodies that are arriving or waiting for a thread
HELD_BYTES = 4 << 30  # of memory, for the bodies, prompts and unsent replies of those in the engine
