"""Resolves the import paths in pickles of `SplineOptimizer` and `KnotMover` from earlier releases.

`__setstate__` of those two classes converts the stored attributes.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# The classes that those pickles name, by module. Their parent packages must be importable too.
_PUBLIC_CLASSES = {
    "dsn_cli.splines.optim.optimizer": "SplineOptimizer",
    "dsn_cli.splines.knots.moves": "KnotMover",
}
_INTERNAL_CLASSES = {
    "dsn_cli.splines.optim.gradients": "PenaltyGradients",
    "dsn_cli.splines.kernels.memory": "DeviceNumbers",
}


class StoredObject:
    """Receives the attributes of a pickled internal object, whose class may no longer exist."""


def register_pickle_aliases(load_public_name: Callable[[str], Any]) -> None:
    """Add the stored module paths to `sys.modules`.

    Args:
        load_public_name: returns the public class with a given name. Only unpickling calls it.
    """

    def create_module(path: str, class_name: str) -> ModuleType:
        def get_class(name: str) -> Any:
            if name != class_name:
                raise AttributeError(f"module {path!r} has no attribute {name!r}")
            return load_public_name(name) if path in _PUBLIC_CLASSES else StoredObject

        module = ModuleType(path)
        vars(module)["__getattr__"] = get_class
        return module

    for path, class_name in (_PUBLIC_CLASSES | _INTERNAL_CLASSES).items():
        package = path.rpartition(".")[0]
        sys.modules[package] = ModuleType(package)
        sys.modules[path] = create_module(path, class_name)
