# The Wasserstein-1 distance between two groups of rows. Add data=csv data.path=FILE data.target=GROUP.
defaults:
  - override /data: breast_cancer
recipe: plain
data: {task: wasserstein, test_fraction: 0.3}
model: {hidden: [64, 64, 64, 64, 64]}
activation: {init: abs}
reg: {lambda: auto}
lipschitz: {max: 1, units: raw}
train: {epochs: auto, batch_size: auto, lr: 0.01, schedule: linear}
