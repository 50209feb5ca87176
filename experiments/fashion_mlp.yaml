# Fashion-MNIST with fewer than one knot per neuron and a low Theorem 1 bound.
defaults:
  - override /data: fashion_mnist
recipe: plain
data: {val_fraction: 0.02}  # the hyperparameters were tuned with val_fraction 0.1
model: {hidden: [256, 128]}
reg: {lambda: 1.3e-3}
train: {epochs: 20, batch_size: 128, lr: 5.0e-3, warmup: 0.15}
