"""Each route's reply, in its own JSON."""
