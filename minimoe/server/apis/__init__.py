"""The HTTP dialects. Each has a schema, a translation to a job, and a writer of the reply."""
