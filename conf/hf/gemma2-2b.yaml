name: google/gemma-2-2b
chat: false
