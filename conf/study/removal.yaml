name: removal
