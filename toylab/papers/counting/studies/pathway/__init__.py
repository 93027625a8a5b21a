"""Appendix D's causal tests of counting with no trace: where the count forms, is retrieved, and is consolidated."""
