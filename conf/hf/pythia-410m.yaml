name: EleutherAI/pythia-410m
chat: false
