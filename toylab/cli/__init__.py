"""The edge: Hydra, wandb, signals and the terminal. It wires the rest together."""
