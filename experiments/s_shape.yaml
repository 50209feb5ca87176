# Classifies an S-shaped region with a 2-4-4-2 network.
defaults:
  - override /data: s_shape
recipe: plain
model: {hidden: [4, 4]}
reg: {lambda: 5.0e-4, mu: 1.5e-3}
train: {epochs: 400, batch_size: 100, lr: 0.08, spline_lr_scale: 0.3, finish: 1200, log_every: 20}
