"""The two commands: they read the command line, start Hydra's jobs, and turn a failure into one line."""
