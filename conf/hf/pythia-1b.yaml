name: EleutherAI/pythia-1b
chat: false
