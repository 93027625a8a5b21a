name: EleutherAI/pythia-2.8b
chat: false
