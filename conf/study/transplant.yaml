name: transplant
