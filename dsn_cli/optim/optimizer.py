"""Proximal Adam and SGD on eq. 17."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import Layer
from dsn_cli.kernels.table import split_table
from dsn_cli.kernels.update_types import Rates
from dsn_cli.optim.gradients import PenaltyGradients
from dsn_cli.optim.proximal import ProximalStep, find_proximal_steps
from dsn_cli.optim.replicas import Replicas
from dsn_cli.optim.soap import find_soap_matrices, update_matrix
from dsn_cli.optim.update import ParameterUpdater, update_parameters
from dsn_cli.pickle_aliases import StoredObject

METHODS = ("adam", "sgd", "soap")
_PICKLED_ATTRIBUTES = ("model", "method", "spline_lr_scale", "steps")
_PICKLED_PENALTY_ATTRIBUTES = ("lam", "mu", "weight_norm")


class SplineOptimizer(Optimizer):
    """Minimizes loss + λ·Σ‖σ‖_BV² + μ·Σ R(w), given the gradients of the loss alone.

    Amplitudes are soft-thresholded in the optimizer's metric, so they reach exactly zero.

    Args:
        model: any module. The penalty is that of its neurons.
        lam, mu, weight_norm: λ, μ and R, which is "l2" or "l1".
        lr, betas, eps: as for `torch.optim.Adam`. The first of `betas` is SGD's momentum.
        params: parameters or groups of them, as in torch; by default all of the model's.
        weight_decay: as for `torch.optim.AdamW`, for all parameters except the splines'.
        method: "adam", "sgd", or "soap": Adam in the eigenbases of each dense layer's gradients.
        spline_lr_scale: the splines' learning rate, as a multiple of their group's `lr`.
        process_group: the processes that train replicas of `model`. By default it is the group of
            the model's `DistributedDataParallel` wrapper, if any. It is not pickled or copied.

    Attributes:
        steps: the number of completed steps.
        penalty: computes the penalty's gradients. Its `lam` and `mu` can be reassigned.

    Raises:
        DsnError: if an argument is invalid.

    Example:
        >>> optimizer = SplineOptimizer(model, lam=1e-4, lr=1e-3, weight_decay=0.01)
        >>> schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    """

    # torch wraps these and the state_dict methods in a decorator whose import takes a second.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def __init__(
        self,
        model: nn.Module,
        lam: float,
        mu: float = 0.0,
        lr: float = 1e-3,
        *,
        params: ParamsT | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        weight_norm: str = "l2",
        method: str = "adam",
        spline_lr_scale: float = 1.0,
        process_group: distributed.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise DsnError(
                f"model must be an nn.Module, got {type(model).__name__}. "
                "Pass parameters as params=."
            )
        if method not in METHODS:
            raise DsnError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in (defaults | {"lam": lam, "mu": mu}).items():
            if not value >= 0:
                raise DsnError(f"{name} must be non-negative, got {value}.")
        if not all(0 <= beta < 1 for beta in betas):
            raise DsnError(f"betas must be in [0, 1), got {betas}.")
        super().__init__(
            model.parameters() if params is None else params, defaults | {"betas": betas}
        )
        self.model, self.method, self.spline_lr_scale = model, method, spline_lr_scale
        self.steps = 0
        self._initialize_internals(lam, mu, weight_norm)
        self.process_group = process_group
        self.penalty.bind()

    def _initialize_internals(self, lam: float, mu: float, weight_norm: str) -> None:
        """Create the transient attributes. The model may be partly unpickled, so it is not read."""
        self.penalty = PenaltyGradients(self.model, lam, mu, weight_norm, _needs_penalty_gradient)
        self.process_group = None
        self._updaters: dict[int, ParameterUpdater] = {}
        self._update_pre_hooks = OrderedDict[int, Callable[[SplineOptimizer], None]]()
        self._update_post_hooks = OrderedDict[int, Callable[[SplineOptimizer], None]]()

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def register_update_pre_hook(self, hook: Callable[[SplineOptimizer], None]) -> RemovableHandle:
        """Call `hook(optimizer)` in each `step`, just before the parameters are updated.

        By then the closure has run, and `.grad` includes the penalty's gradient. Hooks run in the
        order of registration. Like torch's hooks, they are not pickled or copied.

        Returns:
            A handle whose `remove()` unregisters the hook.
        """
        return _register_hook(self._update_pre_hooks, hook)

    def register_update_post_hook(self, hook: Callable[[SplineOptimizer], None]) -> RemovableHandle:
        """Like `register_update_pre_hook`, but after the update and before torch's post-hooks."""
        return _register_hook(self._update_post_hooks, hook)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Add the penalty's gradient to `.grad` and update the parameters.

        Takes torch's optional `closure`, which computes the loss and its gradients, and returns
        the closure's result.
        """
        # torch's wrapper costs a tenth of a small network's step, so use it only when needed.
        needs_wrapper = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        ) and type(self).step is SplineOptimizer.step  # torch wraps a subclass's override itself
        run_step = self._step_with_hooks if needs_wrapper else self._step
        if torch.compiler.is_compiling():  # it would trace into Numba
            run_step = torch.compiler.disable(run_step)
        return run_step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]  # tells torch not to wrap it

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        binding = self.penalty.bind()
        if norms := binding.norms:
            # The penalty reads these, and each replica has just updated them from its local batch.
            statistics = [t for norm in norms for t in (norm.running_mean, norm.running_var)]
            self._replicas.broadcast_tensors(statistics)
        self.penalty.add_gradients(binding)
        for hook in self._update_pre_hooks.values():
            hook(self)
        self._update()
        for hook in self._update_post_hooks.values():
            hook(self)
        return loss

    _step_with_hooks = Optimizer.profile_hook_step(_step)

    @functools.cached_property
    def _replicas(self) -> Replicas:
        return Replicas(self.model, self.process_group)

    @functools.cached_property
    def _soap_matrices(self) -> dict[int, int]:
        return find_soap_matrices(self.model)

    def _update(self) -> None:
        """Update each parameter that has a gradient, which already includes the penalty's."""
        self.steps += 1
        thresholds = self.penalty.thresholds
        proximal_steps: dict[int, ProximalStep] | None = None
        for group in self.param_groups:
            batches: dict[tuple[int, bool], list[ParameterUpdater]] = {}
            for p in group["params"]:
                if p.grad is None:
                    continue
                # Hashing a tensor is slow, so the updaters are keyed by `id`.
                state, updater = self.state[p], self._updaters.get(id(p))
                if updater is None or not updater.is_current(state, thresholds):
                    if proximal_steps is None:
                        steps = find_proximal_steps(self.model)
                        proximal_steps = {id(step.parameter): step for step in steps}
                    updater = ParameterUpdater(p, state, thresholds, proximal_steps.get(id(p)))
                    self._updaters[id(p)] = updater
                state["step"] = step_count = state["step"] + 1
                if self.method == "soap" and (block_count := self._soap_matrices.get(id(p))):
                    rates = self._compute_rates(group, step_count, is_spline=False)
                    update_matrix(p, block_count, state, rates, group["weight_decay"])
                elif (proximal := updater.proximal_step) is None or not proximal.is_active:
                    key = step_count, updater.threshold is not None
                    batches.setdefault(key, []).append(updater)
                elif (rates := self._compute_rates(group, step_count, is_spline=True)).lr:
                    lam = float(self.penalty.lam)
                    proximal.apply(updater.buffers, rates, lam, updater.threshold)
            for (step_count, is_spline), updaters in batches.items():
                decay = 0 if is_spline else group["weight_decay"]
                rates = self._compute_rates(group, step_count, is_spline)
                update_parameters(updaters, rates, decay)

    def _compute_rates(self, group: dict[str, Any], step: int, is_spline: bool) -> Rates:
        lr = float(group["lr"] * (self.spline_lr_scale if is_spline else 1))
        momentum, square_decay = float(group["betas"][0]), float(group["betas"][1])
        mean_scale, square_scale = 1.0, 0.0
        if self.method != "sgd":
            mean_scale, square_scale = 1 / (1 - momentum**step), 1 / (1 - square_decay**step)
        return Rates(lr, mean_scale, square_scale, momentum, square_decay, float(group["eps"]))

    def forget_knots(self) -> None:
        """Reset the moments after other code has refitted the model and rewritten its knots.

        All first moments become zero. Each knot gets the second moment of its neuron's slope b2,
        as a newly inserted knot does.
        """
        for p, state in self.state.items():
            if state:
                state["exp_avg"].zero_()
                if p in self.penalty.thresholds:
                    second_moments = split_table(state["exp_avg_sq"])
                    second_moments.a[:] = second_moments.tau[:] = second_moments.b2

    def state_dict(self) -> dict[str, Any]:
        """Return torch's optimizer state, with the step count under `steps`."""
        return inspect.unwrap(Optimizer.state_dict)(self) | {"steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict`, which may be in the format of version 0.1."""
        saved = copy.deepcopy(state_dict)  # torch would share the tensors with their source
        if "param_groups" not in saved:  # version 0.1: a list of the trainable parameters' moments
            parameters = (p for group in self.param_groups for p in group["params"])
            trainable_indices = (n for n, p in enumerate(parameters) if p.requires_grad)
            states = (state | {"step": saved["steps"]} for state in saved["state"])
            converted = {
                "state": dict(zip(trainable_indices, states, strict=True)),
                "steps": saved["steps"],
            }
            saved = self.state_dict() | converted
        inspect.unwrap(Optimizer.load_state_dict)(self, saved)
        self.steps = saved.get("steps", 0)

    def __getstate__(self) -> dict[str, Any]:
        """Return torch's state, the model and the settings, but no internal objects."""
        settings = {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}
        penalty = {name: getattr(self.penalty, name) for name in _PICKLED_PENALTY_ATTRIBUTES}
        return super().__getstate__() | settings | {"penalty": penalty}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model" not in state:  # torch's `load_state_dict` passes the moments and groups alone
            super().__setstate__(state)
            return
        names = ("defaults", "state", "param_groups", *_PICKLED_ATTRIBUTES)
        super().__setstate__({name: state[name] for name in names})
        penalty = state["penalty"]
        if isinstance(penalty, StoredObject):  # an earlier release pickled the penalty's object
            penalty = vars(penalty)
        self._initialize_internals(*(penalty[name] for name in _PICKLED_PENALTY_ATTRIBUTES))


def _register_hook(hooks: OrderedDict[int, Any], hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _needs_penalty_gradient(layer: Layer) -> bool:
    """Return whether no proximal step of the layer's activation applies the penalty itself."""
    steps = [] if layer.activation is None else find_proximal_steps(layer.activation)
    return not any(step.includes_penalty for step in steps)
