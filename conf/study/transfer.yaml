name: transfer
