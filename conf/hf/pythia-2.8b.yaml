name: EleutherAI/pythia-2.8b
chat: false
dtype: float32  # In half precision, Pythia's attention is mostly rounding error.
