name: EleutherAI/pythia-410m
chat: false
dtype: float32  # In half precision, Pythia's attention is mostly rounding error.
