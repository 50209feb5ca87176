"""Synchronizes the replicas of a model under `DistributedDataParallel`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from dsn_cli.splines.ddp_wrappers import DDP_WRAPPERS


class Replicas:
    """The processes that train replicas of one model.

    Args:
        model: a module, its `DistributedDataParallel` wrapper, or a module around the wrapper.
        process_group: the processes. By default it is the group of the wrapper that holds the
            parameters of `model`. Without such a wrapper, this process trains the model alone.

    Attributes:
        model: the module to evaluate. A wrapper's `forward` would wait for the other processes.
    """

    def __init__(self, model: nn.Module, process_group: distributed.ProcessGroup | None) -> None:
        self.model, self._group = model, process_group
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        if wrappers:
            self.model = wrappers[0].module
        if process_group is None:
            parameters = set(model.parameters())
            groups = (
                wrapper.process_group
                for wrapper in (*wrappers, *DDP_WRAPPERS)
                if not parameters.isdisjoint(wrapper.parameters())
            )
            self._group = next(groups, None)

    def is_rank_zero(self) -> bool:
        """Return whether this process has rank 0 in the group, or has no group."""
        return self._group is None or distributed.get_rank(self._group) == 0

    def broadcast_objects(self, objects: list[Any]) -> list[Any]:
        """Overwrite the items of `objects` with those of rank 0, and return the list."""
        if self._group is not None:
            distributed.broadcast_object_list(objects, group=self._group, group_src=0)
        return objects

    def broadcast_tensors(self, vectors: Sequence[Tensor]) -> None:
        """Overwrite the 1-D `vectors` with those of rank 0, without synchronizing the device."""
        if self._group is not None and vectors:
            distributed.broadcast(buffer := torch.cat([*vectors]), group=self._group, group_src=0)
            torch.split_with_sizes_copy(buffer, [len(v) for v in vectors], out=list(vectors))
