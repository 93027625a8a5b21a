"""Counting target characters in a window of text: Appendix G.1 of "Targeted Retrieval, Compact Representations"."""
