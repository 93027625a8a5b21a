name: dynamics
