# A 1-Lipschitz convolutional classifier for Fashion-MNIST. Follow it with `dsn certify RUN --norm l2`.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
data: {val_fraction: 0.02}  # the hyperparameters were tuned with val_fraction 0.17
model: {channels: [4, 16], kernel_size: 2, pool: stride, hidden: [256, 128]}
activation: {init: abs, max_knots: 4}
reg: {lambda: 1.0e-6}
knots: {rounds: 4}
lipschitz: {max: 1, margin: 0.6, temperature: 0.2, saturation: 0.1, radius: 0.5}
train: {epochs: 30, batch_size: 256, lr: 8.0e-3, schedule: linear, warmup: 0.1}
