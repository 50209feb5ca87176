"""Projected optimization: keeps parameters in their feasible sets around any optimizer's step."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsn_cli.optim.optimizer import SplineOptimizer


class FeasibleSet(NamedTuple):
    """A set of tensors, defined by its projections. None of them modifies its arguments.

    Attributes:
        retract: maps the result of an optimizer's update to a nearby member.
        project_gradient: maps (member, gradient) to the gradient's tangential component.
        project: maps an arbitrary float64 tensor to the nearest member.
    """

    retract: Callable[[Tensor], Tensor]
    project_gradient: Callable[[Tensor, Tensor], Tensor]
    project: Callable[[Tensor], Tensor]


class ConstrainedParameter(NamedTuple):
    """`weight` equals gain·Q for a member Q of `feasible_set`; `gain` broadcasts to its shape."""

    weight: Tensor
    gain: float | Tensor
    feasible_set: FeasibleSet


class SlopeClipping(Protocol):
    """A module that stores limits on its slopes."""

    def clip_slopes(self) -> None:
        """Clip the slopes to their limits, in place."""


class Constraint:
    """Keeps `parameters` in their feasible sets and the slopes of `slope_modules` in their limits.

    A step divides each weight by its gain, projects its gradient onto the tangent space, lets the
    optimizer update Q, retracts Q and multiplies it by the gain. Learning rates and weight decay
    therefore act on Q. Each weight must occur once in `parameters`.
    """

    def __init__(
        self,
        parameters: Iterable[ConstrainedParameter] = (),
        slope_modules: Iterable[SlopeClipping] = (),
    ) -> None:
        self.parameters, self.slope_modules = list(parameters), list(slope_modules)
        self.optimizers = WeakSet[Optimizer]()

    def register_hooks(self, optimizer: Optimizer) -> None:
        """Enforce the constraint in each `optimizer.step()`, also in one that raises.

        Parameters that the optimizer does not update are not changed. Closures and step post-hooks
        see feasible weights. A second call with the same optimizer has no effect.
        """
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            _StepHooks(self, optimizer).register_hooks()


class _StepHooks:
    """The hooks of one constraint on one optimizer, and the state of the current step."""

    def __init__(self, constraint: Constraint, optimizer: Optimizer) -> None:
        self._constraint, self._optimizer = constraint, optimizer
        # The parameters that currently store Q instead of gain·Q, by the id of their weight.
        self._normalized: dict[int, ConstrainedParameter] = {}
        self._is_updating = False
        # SplineOptimizer clips the slopes of its model's splines in its own update.
        clips_slopes = isinstance(optimizer, SplineOptimizer)
        self._clipped_modules = set(optimizer.model.modules()) if clips_slopes else set()  # type: ignore[attr-defined]

    def register_hooks(self) -> None:
        """Register the hooks. torch has no hook for exceptions, so this also wraps `step`."""
        optimizer, step = self._optimizer, self._optimizer.step
        if isinstance(optimizer, SplineOptimizer):  # its penalty needs the unnormalized weights
            pre_hook = optimizer.register_update_pre_hook(lambda _: self._begin_update())
        else:
            pre_hook = optimizer.register_step_pre_hook(self._on_step_start)
        # A subclass can change the weights after the update, which only torch's hook covers.
        if isinstance(optimizer, SplineOptimizer) and type(optimizer).step is SplineOptimizer.step:
            post_hook = optimizer.register_update_post_hook(self._on_step_end)
        else:
            post_hook = optimizer.register_step_post_hook(self._on_step_end)
        pre_hooks: Any = pre_hook.hooks_dict_ref()
        post_hooks: Any = post_hook.hooks_dict_ref()
        post_hooks.move_to_end(post_hook.id, last=False)

        @functools.wraps(step)
        def run_guarded_step(_optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            pre_hooks.move_to_end(pre_hook.id)  # so that no other hook sees normalized weights
            try:
                return step(*args, **kwargs)
            finally:
                self._end_update()

        # Learning rate schedulers and GradScaler inspect `step` as a bound method.
        run_guarded_step.__wrapped__ = type(optimizer).step  # type: ignore[assignment]
        optimizer.step = MethodType(run_guarded_step, optimizer)  # type: ignore[method-assign]

    def _on_step_start(self, _optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        """Begin the update now or, if the step has a closure, after each call of the closure."""
        if len(args) > 1 and callable(args[1]):  # args[0] is the optimizer
            return (args[0], functools.partial(self._run_closure, args[1]), *args[2:]), kwargs
        if closure := kwargs.get("closure"):
            return args, kwargs | {"closure": functools.partial(self._run_closure, closure)}
        self._begin_update()
        return None

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        """Evaluate `closure` at a feasible point. L-BFGS calls this between its updates."""
        self._end_update()
        loss = closure()
        self._begin_update()
        return loss

    def _on_step_end(self, *_: object) -> None:
        self._begin_update()  # no effect, unless the optimizer never called its closure
        self._end_update()

    def _begin_update(self) -> None:
        """Replace each optimized weight by Q, and its gradient by the tangent gradient of Q."""
        if self._is_updating:
            return
        self._is_updating = True
        optimized_ids = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        with torch.no_grad():
            for parameter in self._constraint.parameters:
                weight, gain, feasible_set = parameter
                if (grad := weight.grad) is not None and id(weight) in optimized_ids:
                    if isinstance(gain, Tensor) or gain != 1:
                        weight.div_(gain)
                        grad.mul_(gain)
                    self._normalized[id(weight)] = parameter
                    grad.copy_(feasible_set.project_gradient(weight, grad))

    def _end_update(self) -> None:
        """Retract each Q, restore its gain and clip the slopes, if an update has begun."""
        if not self._is_updating:
            return
        with torch.no_grad():
            try:
                for key, (weight, gain, feasible_set) in list(self._normalized.items()):
                    torch.mul(feasible_set.retract(weight), gain, out=weight)
                    del self._normalized[key]
            finally:  # a retraction can fail too, for example by running out of memory
                self._is_updating = False
                while self._normalized:
                    weight, gain, _ = self._normalized.popitem()[1]
                    weight.mul_(gain)
            for module in self._constraint.slope_modules:
                if module not in self._clipped_modules:
                    module.clip_slopes()
