"""A standard torch training loop for the ReLU and `deepsplines` baselines."""

from collections.abc import Callable, Iterator

import torch

from benchmarks import harness
from dsn_cli.config import Config
from dsn_cli.data.sources.registry import load_source_data
from dsn_cli.data.splits import Dataset
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.tasks import prepare_dataset
from dsn_cli.training.setup import create_network


def load_config_and_dataset(*overrides: str) -> tuple[Config, Dataset]:
    """Return the config that the Hydra `overrides` compose, and its prepared dataset."""
    config = make_plan(list(overrides), False).jobs[0].config
    return config, prepare_dataset(load_source_data(config), config)


def create_baseline_step(config: Config, dataset: Dataset, baseline: str) -> Callable[[], None]:
    """Return a function that runs the next training step with torch's fused Adam.

    `baseline` is "relu" or "deepsplines". The loss of the latter includes its BV² penalty.
    """
    train_split, is_deepsplines = dataset.splits["train"], baseline == "deepsplines"
    overrides = {"activation.name": "spline" if is_deepsplines else "relu"}
    body = create_network(config.replace_values(overrides), dataset).body
    if is_deepsplines:
        model = harness.build_deepsplines_network(body, train_split.inputs[:2])
    else:
        model = body.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), config.train.lr, fused=True)

    def generate_batches() -> Iterator[torch.Tensor]:
        while True:
            yield from torch.randperm(len(train_split)).split(config.train.batch_size)

    def train_step(rows: torch.Tensor) -> None:
        inputs = train_split.inputs.index_select(0, rows)
        labels = train_split.targets.index_select(0, rows)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        (loss + config.reg.lam * model.BV2() if is_deepsplines else loss).backward()
        optimizer.step()

    batch_iterator = generate_batches()
    return lambda: train_step(next(batch_iterator))
