"""vLLM's spellings, turned into minimoe's own. It imports nothing heavy, so that `--help` can use it."""
