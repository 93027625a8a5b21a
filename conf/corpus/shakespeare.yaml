name: shakespeare
path: null
