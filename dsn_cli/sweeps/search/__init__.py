"""Hyperparameter search: a sweep whose jobs receive their values from Optuna when they start."""
