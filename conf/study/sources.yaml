name: sources
