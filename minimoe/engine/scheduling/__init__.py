"""What each step computes, and who holds which part of the cache. Nothing here imports torch."""
