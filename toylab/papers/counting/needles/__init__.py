"""Records hidden in a long passage: the counting task for pretrained models."""
