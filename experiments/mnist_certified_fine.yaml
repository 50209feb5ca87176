# A 1-Lipschitz classifier for MNIST, for the radius 0.3.
defaults:
  - override /data: mnist
  - override /model: cnn
data: {val_fraction: 0.02, crop: 1}  # the hyperparameters were tuned with val_fraction 0.17
model: {channels: [8, 32], kernel_size: 4, pool: stride, hidden: [128, 128]}
activation: {init: abs, max_knots: 4}
reg: {lambda: 1.0e-6}
knots: {rounds: 4}
lipschitz: {max: 1, margin: 0.5, temperature: 0.12, radius: 0.3}
train: {epochs: 30, batch_size: 256, lr: 8.0e-3, schedule: linear, warmup: 0.1}
