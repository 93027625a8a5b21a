name: behavior
