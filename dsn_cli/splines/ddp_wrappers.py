"""Records each `DistributedDataParallel` wrapper when it is built.

A module has no reference to its wrapper, but the optimizer and the knot moves need the wrapper's
process group when they are given the wrapped module. `splines.module` imports this file, so the
hook is registered before any model with a `Spline` can be wrapped.
"""

import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

DDP_WRAPPERS: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


@register_module_module_registration_hook
def _record_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        DDP_WRAPPERS.add(parent)
