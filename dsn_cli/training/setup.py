"""Creates the initial network, and chooses its device and thread count."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.errors import DsnError
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.lipschitz.constraints.monotone import initialize_monotone_network
from dsn_cli.networks.models import adapt_body, build_body
from dsn_cli.networks.models.additive import initialize_intercepts
from dsn_cli.networks.network import Network, wrap_body

# Below this many multiplications in a batch's forward pass, more threads only slow it down.
_MIN_THREADED_MULTIPLICATIONS = 4e6
# From this many on, a step takes milliseconds on two cores, which exceeds a GPU's launch overhead.
_MIN_GPU_MULTIPLICATIONS = 5e7


def create_network(
    config: Config, dataset: Dataset, sizes: Mapping[str, int] | None = None
) -> Network:
    """Copy the weights of `dataset.parent`, or else initialize them from `config.seed` alone.

    `sizes` are the layer sizes of a checkpoint that will be loaded; None chooses new ones.
    """
    scalings = copy.deepcopy((dataset.input_scaling, dataset.output_scaling))
    if dataset.parent is not None:
        return wrap_body(copy.deepcopy(dataset.parent.body), dataset.interface, *scalings)
    batch_size = min(config.train.batch_size, len(dataset.splits["train"]))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        body = build_body(config.model, config.activation, dataset.interface, sizes, batch_size)
    if config.lipschitz.max is None or config.model.has_input_splines:
        adapt_body(config.model, body, dataset.splits["train"].inputs)
    has_plain_loss = config.train.class_weights is None and config.lipschitz.max is None
    if config.model.is_additive and dataset.interface.classes and has_plain_loss:
        train = dataset.splits["train"]
        initialize_intercepts(
            body, train.targets.bincount(train.weights, dataset.interface.outputs)
        )
    network = wrap_body(body, dataset.interface, *scalings)
    if dataset.interface.monotone:
        initialize_monotone_network(network, dataset.splits["train"].inputs)
    return network


def find_accelerator() -> str | None:
    """Return "cuda" or "mps" if such a device is available, and None otherwise."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


@torch.no_grad()
def should_use_gpu(config: Config, network: Network) -> bool:
    """Return whether a step has enough arithmetic to outweigh the GPU's kernel launch overhead."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, evaluation_mode(network.body):
        network.body(torch.zeros(1, *network.interface.input_shape))
    return counter.get_total_flops() / 2 * config.train.batch_size >= _MIN_GPU_MULTIPLICATIONS


def choose_device(name: str, is_gpu_faster: Callable[[], bool] = lambda: True) -> torch.device:
    """Return the device `name`. "auto" selects an available GPU if `is_gpu_faster()`, or the CPU.

    Raises:
        DsnError: if the device is not available.
    """
    if name == "auto":
        accelerator = find_accelerator()
        name = accelerator if accelerator and is_gpu_faster() else "cpu"
    device = torch.device(name)
    if (device.index or 0) >= getattr(torch, device.type).device_count():
        raise DsnError(f"device={name} is not available on this machine. Use device=auto.")
    return device


def choose_threads(config: Config, network: Network, available_threads: int) -> int:
    """Return `config.threads` if it is set, 1 for a small network, or else `available_threads`.

    With one thread, a small network gives the same result alone and in a sweep.
    """
    if config.threads is not None:
        return config.threads
    uses_weights_once = config.model.is_fully_connected or len(network.interface.input_shape) == 1
    multiplication_count = config.train.batch_size * sum(p.numel() for p in network.parameters())
    is_small = uses_weights_once and multiplication_count < _MIN_THREADED_MULTIPLICATIONS
    return 1 if is_small else available_threads


@contextmanager
def use_threads(thread_count: int | None) -> Iterator[None]:
    """Set torch's thread count within the context, unless `thread_count` is None."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
