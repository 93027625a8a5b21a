"""The paper "Targeted Retrieval, Compact Representations": counting with and without a chain of thought."""
