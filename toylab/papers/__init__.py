"""One package for each paper: its tasks, its studies and its claims."""
