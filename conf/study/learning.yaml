name: learning
