"""Converts a model's torch.fx trace to a `Graph`, and rejects unsupported operations by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.fidelity import call_node, check_trace
from dsn_cli.graph.layers import match_layer
from dsn_cli.graph.modes import evaluation_mode, is_weight_hook, list_forward_hooks
from dsn_cli.graph.trace import RESHAPE_OPS, BatchNorm, trace_model
from dsn_cli.lipschitz.rules import operations
from dsn_cli.lipschitz.rules.graph import Graph, Step
from dsn_cli.lipschitz.rules.operations import (
    NO_RULE_REASON,
    create_probe,
    get_sample_shape,
    to_double,
)
from dsn_cli.lipschitz.rules.primitives import Affine, Rule, Shape
from dsn_cli.lipschitz.rules.verification import (
    copy_as_double,
    run_without_body,
    verify_norm_folding,
    verify_steps,
)
from dsn_cli.lipschitz.rules.weighted import ColumnGather
from dsn_cli.networks.network import Network
from dsn_cli.splines.columns import ColumnSplines

_ARITHMETIC_OPERATIONS = {"add", "sub", "mul", "truediv", "div", "neg"}
_DROPOUT_OPERATIONS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_LEAF_TYPES = (Network, *operations.CIRCULAR_PADS)


@torch.inference_mode(False)
def build_graph(model: nn.Module, input_shape: Sequence[int]) -> Graph:
    """Return the graph of `model` in evaluation mode, for inputs of shape (batch, *input_shape).

    Raises:
        DsnError: unless the model runs the traced operations in every gradient mode, and each
            operation has a rule that agrees with it in values and derivatives.
    """
    shape = tuple(input_shape)
    if not shape or min(shape) < 1:
        raise DsnError(f"input_shape must be the shape of one sample, such as (784,), got {shape}.")
    builder = _GraphBuilder(model, shape)
    for module in model.modules():
        is_weighted = hasattr(module, "kernel_size") or isinstance(module, nn.Linear)
        if not all(is_weighted and is_weight_hook(hook) for hook in list_forward_hooks(module)):
            raise _UnsupportedModelError(
                builder.format_label(module), "a forward hook could change its output"
            )
    with evaluation_mode(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        rng_state = torch.get_rng_state()
        try:
            output_step = builder.add_model(model, _TracedTensor(0, shape, 0)).step
        finally:  # takes precedence, since randomness also makes the trace check fail
            if not rng_state.equal(torch.get_rng_state()):
                raise _UnsupportedModelError(
                    builder.format_label(model), "it generates random numbers in evaluation mode"
                )
    neuron_steps = tuple(builder.neuron_steps.get(i, step) for i, step in enumerate(builder.steps))
    return replace(
        Graph(tuple(builder.steps)).extract_subgraph(output_step),
        neuron_graph=Graph(neuron_steps).extract_subgraph(output_step),
    )


class _UnsupportedModelError(DsnError):
    """An error whose arguments are the label of a module or operation, and the reason."""

    def __str__(self) -> str:
        return "No Lipschitz bound for {}: {}.".format(*self.args)


@dataclass(frozen=True)
class _TracedTensor:
    """A tensor that depends on the input: the output of step `step`, viewed with `shape`."""

    step: int
    shape: Shape
    storage_id: int  # shared by all views of one tensor


class _GraphBuilder:
    """Accumulates the steps of a graph, and verifies each one as it is added."""

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        self.module_paths = {module: path for path, module in model.named_modules()}
        self.steps = [Step("input", None, (), shape)]
        self.neuron_steps: dict[int, Step] = {}
        # By storage ID, the last step that modified the storage in place.
        self.last_writes: dict[int, int] = {}

    def format_label(self, module: nn.Module) -> str:
        """Return the class name of `module`, followed by its path in the model."""
        path = self.module_paths.get(module)
        return type(module).__name__ + (f" ({path})" if path else "")

    def add_model(self, model: nn.Module, x: _TracedTensor) -> _TracedTensor:
        """Trace `model`, add its steps for the input `x`, and return its output."""
        input_node, *nodes, output_node = all_nodes = trace_model(
            model, deep=True, leaf_types=_LEAF_TYPES
        )
        values: dict[fx.Node, Any] = {input_node: x}
        for node in nodes:
            name = self.format_label(owner := node.meta["owner"])
            if node.op != "call_module" and not owner.__module__.startswith("torch.nn"):
                name = f"{getattr(node.target, '__name__', node.target)} in {name}"
            try:
                values[node] = self._add_node(name, node, values)
            except _UnsupportedModelError:
                raise
            except Exception as error:  # torch raises many types for invalid shapes or arguments
                raise _UnsupportedModelError(name, error) from error
        y = values.get(output_node.args[0]) if isinstance(output_node.args[0], fx.Node) else None
        if not isinstance(y, _TracedTensor) or self._is_stale(y):
            raise _UnsupportedModelError(
                self.format_label(model), "it must return one tensor, with no later in-place change"
            )
        try:
            check_trace(model, all_nodes, x.shape, _LEAF_TYPES)
        except Exception as error:
            raise _UnsupportedModelError(self.format_label(model), error) from error
        return y

    def _is_stale(self, x: Any) -> bool:
        """Return whether a later in-place operation has overwritten the storage of `x`."""
        return isinstance(x, _TracedTensor) and x.step < self.last_writes.get(x.storage_id, 0)

    def _add_node(self, name: str, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        operands = [values[source] for source in node.all_input_nodes]
        if any(map(self._is_stale, operands)):
            raise DsnError("it reads a tensor that was changed in place; avoid `+=` and inplace")
        if error := node.meta.get("error"):
            is_torch_module = node.meta["module"].__module__.startswith("torch.nn")
            raise DsnError(
                NO_RULE_REASON if is_torch_module else f"torch.fx cannot trace it ({error})"
            )
        args: Any
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda a: values[a] if isinstance(a, fx.Node) else a
        )
        if not any(isinstance(operand, _TracedTensor) for operand in operands):
            if node.op == "call_function" and node.meta["op_name"]:  # arithmetic on sizes
                size = node.target(*args, **kwargs)  # type: ignore[operator]
                if not isinstance(size, Tensor):
                    return size
            raise DsnError(NO_RULE_REASON)
        first_new_step, y = len(self.steps), self._add_call(name, node, operands, args, kwargs)
        if len(self.steps) > first_new_step and not isinstance(node.meta.get("module"), Network):
            self.steps[-1] = replace(self.steps[-1], module=node.meta.get("module"))
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        tensors += node.meta["module"].state_dict().values() if node.op == "call_module" else []
        if any(map(Tensor.is_floating_point, tensors)):
            self.steps[-1] = replace(self.steps[-1], has_weights=True)
        if node.meta["in_place"] and not isinstance(args[0], _TracedTensor):
            raise DsnError("it modifies the model's state in place")
        if isinstance(y, _TracedTensor) and not isinstance(node.meta.get("module"), Network):
            self._verify_node(node, values, range(first_new_step, len(self.steps)), y)
        if node.meta["in_place"]:
            y = replace(y, storage_id=args[0].storage_id)
            self.last_writes[y.storage_id] = y.step
        if isinstance(y, _TracedTensor) and (layer_match := match_layer(node, len(y.shape) + 1)):
            source_steps = tuple(values[term.input_node].step for term in layer_match[1])
            self.neuron_steps[y.step] = Step(name, None, source_steps, y.shape, layer_match[0])
        return y

    def _verify_node(self, node: fx.Node, values: dict, new_steps: range, y: _TracedTensor) -> None:
        sources = [
            source for source in node.all_input_nodes if isinstance(values[source], _TracedTensor)
        ]
        module = copy_as_double(node.meta["module"]) if node.op == "call_module" else None
        arguments = fx.node.map_aggregate((node.args, node.kwargs), operations.convert_argument)

        def run_node(*operands: Tensor) -> Tensor:
            pairs = zip(sources, operands, strict=True)
            tensors = {source: x.view(-1, *values[source].shape) for source, x in pairs}
            args: Any
            args, kwargs = fx.node.map_arg(arguments, lambda n: tensors.get(n, values[n]))
            result = call_node(node, args, kwargs) if module is None else module(*args, **kwargs)
            return result.reshape(len(operands[0]), -1)

        operand_steps = [values[source].step for source in sources]
        reads_batch_size = not new_steps or len(sources) < len(node.all_input_nodes)
        verify_steps(self.steps, new_steps, y.step, operand_steps, run_node, reads_batch_size)
        if isinstance(module, BatchNorm) and isinstance(rule := self.steps[y.step].rule, Affine):
            verify_norm_folding(module, rule)

    def _add_call(self, name: str, node: fx.Node, operands: list, args: Any, kwargs: Any) -> Any:
        op_name, module, x = node.meta["op_name"], node.meta.get("module"), operands[0]
        if isinstance(module, Network):
            return self._add_network(module, x)
        if isinstance(module, ColumnSplines):
            x = self._add_step(name, ColumnGather(x.shape, module.get_input_indices().cpu()), x)
        if node.op == "call_module" or op_name in ("relu", "leaky_relu"):
            return self._add_step(name, operations.build_module_rule(module, x.shape), x)
        # A size operand is not a constant, because it can be the batch size.
        if (
            op_name in _ARITHMETIC_OPERATIONS
            and not kwargs
            and all(isinstance(v, _TracedTensor) for v in operands)
        ):
            return self._add_arithmetic(name, op_name, *args)
        if op_name in ("cat", "concat"):
            return self._add_concatenation(name, *args, **kwargs)
        if not args or args[0] is not x or any(isinstance(v, _TracedTensor) for v in operands[1:]):
            raise DsnError(NO_RULE_REASON)
        if op_name in _DROPOUT_OPERATIONS:
            if kwargs.get("training", True):
                raise DsnError("it is random in evaluation mode; pass training=self.training")
            return x
        function = getattr(Tensor, op_name) if node.op == "call_method" else node.target
        call = operations.Call(op_name, function, args[1:], kwargs)
        if op_name in ("size", "dim") or (op_name == "getattr" and args[1] in ("shape", "ndim")):
            return call(create_probe(x.shape))
        if op_name in RESHAPE_OPS:
            return replace(x, shape=get_sample_shape(call(create_probe(x.shape))))
        rule, previous_step = operations.build_call_rule(call, x.shape), self.steps[x.step]
        if fused_rule := operations.fuse_padding(rule, previous_step.rule):
            rule, x = fused_rule, replace(x, step=previous_step.sources[0])
        y = self._add_step(name, rule, x)
        return replace(y, storage_id=x.storage_id) if call.is_view(x.shape) else y

    def _add_step(self, name: str, rule: Rule | None, *terms: _TracedTensor) -> _TracedTensor:
        shape = rule.output_shape if rule else terms[0].shape
        self.steps.append(Step(name, rule, tuple(term.step for term in terms), shape))
        return _TracedTensor(len(self.steps) - 1, shape, len(self.steps) - 1)

    def _add_concatenation(
        self, name: str, tensors: list[_TracedTensor], dim: int = 0
    ) -> _TracedTensor:
        """Represent a concatenation as a sum of zero-padded terms with disjoint supports."""
        if not all(isinstance(term, _TracedTensor) for term in tensors):
            raise DsnError("only tensors that depend on the input can be concatenated")
        rules = operations.build_concatenation_rules([term.shape for term in tensors], dim)
        total, *padded_terms = (
            self._add_step(name, *pair) for pair in zip(rules, tensors, strict=True)
        )
        for term in padded_terms:
            total = self._add_step(name, None, total, term)
            self.steps[-1] = replace(self.steps[-1], is_disjoint=True)
        return total

    def _add_network(self, network: Network, x: _TracedTensor) -> _TracedTensor:
        if network.interface.link == "log":
            raise DsnError("its prediction is an exponential; `dsn certify` bounds its logarithm")
        x = replace(
            x,
            shape=get_sample_shape(create_probe(x.shape).view(-1, *network.interface.input_shape)),
        )
        offset, scale = map(to_double, network.input_scaling.buffers())
        scaled = self._add_step(
            "input scaling", Affine(x.shape, to_double(1 / scale), shift=offset), x
        )
        self.module_paths |= {module: path for path, module in network.body.named_modules()}
        y = self.add_model(network.body, scaled)
        offset, scale = map(to_double, network.output_scaling.buffers())
        output = self._add_step("output scaling", Affine(y.shape, scale, bias=offset), y)

        def scale_inputs(inputs: Tensor) -> Tensor:
            body_outputs = inputs.new_zeros(len(inputs), *y.shape)
            return run_without_body(network, inputs.view(-1, *x.shape), body_outputs)[0]

        def scale_outputs(outputs: Tensor) -> Tensor:
            inputs = outputs.new_zeros(len(outputs), *x.shape)
            return run_without_body(network, inputs, outputs.view(-1, *y.shape))[1]

        for source, result, operation in ((x, scaled, scale_inputs), (y, output, scale_outputs)):
            new_steps = range(result.step, result.step + 1)
            verify_steps(self.steps, new_steps, result.step, [source.step], operation)
        return output

    def _add_arithmetic(
        self, name: str, op_name: str, left: Any, right: Any = None
    ) -> _TracedTensor:
        if op_name == "neg":
            op_name, right = "mul", -1.0
        if op_name == "sub" and isinstance(right, _TracedTensor):
            op_name, right = "add", self._add_arithmetic(name, "neg", right)
        if op_name in ("add", "mul") and not isinstance(left, _TracedTensor):
            left, right = right, left
        if not isinstance(right, _TracedTensor):
            constant = to_double(torch.as_tensor(right, dtype=torch.float64, device="cpu"))
            if op_name in ("div", "truediv"):
                op_name, constant = "mul", to_double(1 / constant)
            parameter_name = {"add": "bias", "sub": "shift", "mul": "slope"}[op_name]
            return self._add_step(name, Affine(left.shape, **{parameter_name: constant}), left)
        if op_name != "add" or left.shape != right.shape:
            raise DsnError(
                "input-dependent tensors can only be added or subtracted, in equal shapes"
            )
        return self._add_step(name, None, left, right)
