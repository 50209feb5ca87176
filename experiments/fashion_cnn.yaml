# Fashion-MNIST with four convolutions and one hidden layer.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
data: {flip: true, crop: 1}
model: {convs_per_stage: 2, hidden: [128]}
reg: {lambda: 1.0e-4}
train: {epochs: 15, lr: 4.0e-3, warmup: 0.1}
