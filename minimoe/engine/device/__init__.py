"""Runs steps on a GPU or the CPU: inputs, graphs, the cache's tensors and sampling."""
