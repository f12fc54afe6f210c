"""From a prompt or a chat to the engine's sequences, and from their tokens to a reply."""
