# A 1-Lipschitz classifier for MNIST, for the radius 1.58.
defaults:
  - override /data: mnist
  - override /model: cnn
data: {val_fraction: 0.02}  # the hyperparameters were tuned with val_fraction 0.17
model: {channels: [4, 16], kernel_size: 2, pool: stride, hidden: [384, 256]}
activation: {init: abs, max_knots: 4}
reg: {lambda: 1.0e-6}
knots: {rounds: 4}
lipschitz: {max: 1, margin: 1.7, temperature: 0.4, saturation: 0.25, radius: 1.58}
train: {epochs: 24, batch_size: 256, lr: 8.0e-3, schedule: linear, warmup: 0.1}
