name: circuit
