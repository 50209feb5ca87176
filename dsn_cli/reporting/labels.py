"""The readable names of config keys and bounds in a sweep's tables and plots."""

from collections import Counter
from collections.abc import Iterable

from dsn_cli.tasks.scores import PSNR, Score

_KEY_LABELS = {
    "reg.lambda": "λ",
    "reg.mu": "μ",
    "train.lr": "learning rate",
    "lipschitz.max": "guaranteed constant",
    "activation.max_knots": "max. knots per neuron",
    "model.hidden": "hidden layers",
}


def get_key_label(key: str) -> str:
    """Return the label of the config key `key`, such as "batch size" for `train.batch_size`."""
    return _KEY_LABELS.get(key, key.rpartition(".")[2].replace("_", " "))


def get_bound_units(score: Score) -> str:
    """Return the norm and the units of `lipschitz/upper` in runs whose main score is `score`."""
    return "ℓ2" if score == PSNR else "ℓ1, scaled data"


def build_key_labels(keys: Iterable[str]) -> dict[str, str]:
    """Return a distinct label for each key. Keys that would share one keep their full names."""
    labels = {key: get_key_label(key) for key in keys}
    label_counts = Counter(labels.values())
    return {key: label if label_counts[label] == 1 else key for key, label in labels.items()}
