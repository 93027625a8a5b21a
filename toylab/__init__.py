"""Train small transformers to count, and find out how they do it."""
