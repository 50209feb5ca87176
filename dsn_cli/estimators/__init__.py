"""The scikit-learn estimators. They import torch when they are first fitted or loaded."""
