"""Loads the small data sets that are bundled with scikit-learn."""

from dsn_cli.config.data import DataConfig
from dsn_cli.data.raw import RawData

NAMES = ("digits", "iris", "wine", "breast_cancer", "diabetes", "linnerud")


def load_bundled(config: DataConfig) -> RawData:
    """Load the scikit-learn data set `config.name`, which is one of `NAMES`."""
    from sklearn import datasets

    # By default, diabetes is standardized on all rows, including the held-out ones.
    options = {"scaled": False} if config.name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{config.name}")(**options)
    features = [str(name) for name in bunch.feature_names]
    target_names = [str(name) for name in bunch.get("target_names", ["target"])]
    if config.name in ("diabetes", "linnerud"):
        targets = bunch.target.reshape(len(bunch.data), -1)
        return RawData(
            bunch.data, targets, features=features, target_names=target_names, task="regression"
        )
    inputs = bunch.images[:, None] if config.name == "digits" else bunch.data
    return RawData(
        inputs,
        bunch.target,
        target_names,
        features,
        ["target"],
        white_level=16.0,
        task="classification",
    )
