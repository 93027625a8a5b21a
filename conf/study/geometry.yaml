name: geometry
