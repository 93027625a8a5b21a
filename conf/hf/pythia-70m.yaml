name: EleutherAI/pythia-70m
chat: false
