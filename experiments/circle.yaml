# Classifies a disk with two hidden neurons that each learn a parabola. μ aligns them with the axes.
defaults:
  - override /data: circle
recipe: plain
model: {hidden: [2]}
activation: {max_knots: 16}
reg: {lambda: 1.0e-4, mu: 2.0e-2, weight_norm: l1}
knots: {tolerance: 6.0e-4}
train: {epochs: 300, batch_size: 100, lr: 0.03, finish: 2400, log_every: 15}
