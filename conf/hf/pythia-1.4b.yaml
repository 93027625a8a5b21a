name: EleutherAI/pythia-1.4b
chat: false
