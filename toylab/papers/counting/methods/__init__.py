"""What several of the counting paper's studies share."""
