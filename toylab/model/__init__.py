"""The decoder that is trained from scratch."""
