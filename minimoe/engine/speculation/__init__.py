"""Speculative decoding: a scheduler and a runner that take the plain ones' places."""
