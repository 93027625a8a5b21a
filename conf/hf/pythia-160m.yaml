name: EleutherAI/pythia-160m
chat: false
