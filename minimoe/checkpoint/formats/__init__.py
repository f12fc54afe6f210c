"""The ways in which a checkpoint stores a matrix, and which of them a config names."""
