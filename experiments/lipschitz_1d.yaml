# cos(7πx)/(7π), whose slope reaches ±1, fitted under a Lipschitz constant of 1.
defaults:
  - override /data: cosine
recipe: plain
model: {hidden: [10, 10, 10]}
activation: {max_knots: 48}
reg: {lambda: 1.0e-7}
knots: {rounds: 2}
lipschitz: {max: 1}
train: {epochs: 4000, batch_size: 200, lr: 0.01, log_every: 100}
