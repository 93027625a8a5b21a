"""The counting paper's studies, one in each file, with their claims."""
