# One spline for any data with one input: a convex problem, which L-BFGS refinement solves exactly.
defaults:
  - override /data: wave
recipe: plain
model: {hidden: []}
activation: {max_knots: 256}
reg: {lambda: 1.0e-3}
knots: {tolerance: 0.0005}
train: {epochs: 1, lr: 1.0e-4, finish: 600}
