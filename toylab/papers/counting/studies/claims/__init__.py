"""The findings of "Targeted Retrieval, Compact Representations", as rules. docs/claims.md gives their reasons."""
