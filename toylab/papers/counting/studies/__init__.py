"""The studies of "Targeted Retrieval, Compact Representations", on counting and needles."""
