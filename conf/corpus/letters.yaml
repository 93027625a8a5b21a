name: letters
path: null
