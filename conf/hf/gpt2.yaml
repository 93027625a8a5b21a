name: openai-community/gpt2
chat: false
