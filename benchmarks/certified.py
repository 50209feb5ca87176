"""Compares the certified accuracy of a preset with that of `deel-torchlip`.

    python -m benchmarks.certified PRESET [KEY=VALUE …]

The baseline has the same layers with GroupSort activations, and the same data, loss and CPU time.
Its learning rate is selected on the validation split in short trials.
"""

import itertools
import math
import sys
import time

import torch
from deel import torchlip
from torch import nn

from benchmarks import runs
from benchmarks.baseline_loop import load_config_and_dataset
from benchmarks.markdown import print_heading, print_row
from dsn_cli import Centring, Spline
from dsn_cli.training.loop import Trainer
from dsn_cli.training.setup import create_network

_LEARNING_RATES, _TRIAL_TIME_FRACTION = (1e-3, 3e-3, 1e-2), 0.1


def build_baseline(body):
    """Return the `deel-torchlip` equivalent of `body`, without its output activation."""
    layers = []
    for module in list(body)[:-1]:
        if isinstance(module, nn.Linear):
            module = torchlip.SpectralLinear(module.in_features, module.out_features)
        elif isinstance(module, nn.Conv2d):
            sizes = (
                module.in_channels,
                module.out_channels,
                module.kernel_size,
                module.stride,
                module.padding,
            )
            module = torchlip.SpectralConv2d(*sizes)
        elif isinstance(module, Centring):
            module = Centring(module.num_features)
        layers.append(torchlip.GroupSort2() if isinstance(module, Spline) else module)
    return nn.Sequential(*layers)


def train_baseline(trainer, lr, seconds):
    """Train the baseline for `seconds` of CPU time, and return it with its epoch count.

    The learning rate follows the presets' warm-up and linear decay, as a function of elapsed time.
    """
    torch.manual_seed(trainer.config.seed)
    baseline, train_split = build_baseline(trainer.body), trainer.splits["train"]
    optimizer, start = torch.optim.Adam(baseline.parameters(), fused=True), time.process_time()
    batches = itertools.chain.from_iterable(map(trainer.sample_batches, itertools.count()))
    for step, rows in enumerate(batches):
        if (progress := (time.process_time() - start) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = lr * min(10 * progress, 1) * (1 - progress)
        batch = trainer.task.build_batch(train_split, rows, trainer.config.data, [step])
        optimizer.zero_grad()
        trainer.loss(baseline(batch.inputs), batch.targets).backward()
        optimizer.step()
    return baseline.eval(), step / trainer.steps_per_epoch


@torch.no_grad()
def evaluate_baseline(trainer, baseline, split_name):
    """Return the accuracy and the certified accuracy, assuming a Lipschitz constant of 1."""
    split = trainer.splits[split_name]
    with nn.utils.parametrize.cached():
        logits, labels = baseline(split.inputs), split.targets[:, None]
    margins = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -math.inf).amax(1)
    return [
        (margins > radius * math.sqrt(2)).float().mean()
        for radius in (0, trainer.constraint.radius)
    ]


def main(preset, *overrides):
    overrides = (f"experiment={preset}", *overrides)
    runs.train_run(*overrides, "train.epochs=1")  # warm-up: compiles the kernels
    metrics, _, seconds = runs.train_run(*overrides)
    config, dataset = load_config_and_dataset(*overrides)
    trainer = Trainer(config, create_network(config, dataset), dataset, torch.device("cpu"))

    def run_trial(lr):
        trial_model, _ = train_baseline(trainer, lr, _TRIAL_TIME_FRACTION * seconds)
        return evaluate_baseline(trainer, trial_model, "val")[1]

    lr = max(_LEARNING_RATES, key=run_trial)
    baseline, epochs = train_baseline(trainer, lr, seconds)
    dsn_scores = metrics["accuracy/test"], metrics["certified_accuracy/test"]
    print_heading(f"{preset}, {seconds:.0f} s", "epochs", "clean", "certified")
    print_row("dsn", str(config.train.epochs), *map("{:.2%}".format, dsn_scores))
    baseline_scores = map("{:.2%}".format, evaluate_baseline(trainer, baseline, "test"))
    print_row(f"deel-torchlip, learning rate {lr}", f"{epochs:.0f}", *baseline_scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
