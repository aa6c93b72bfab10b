"""The check of exercise 10. It finds the answer's layers by their gradients, not by their names."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .comparison import WrongAnswer, compute_gradients, format_failure, is_close

OUTPUT_NAMES = "mean", "log_std", "values", "vexes"
# observation_size, action_size, hidden_size and the number of states
SHAPES = [(1, 1, 1, 1), (2, 1, 3, 1), (3, 2, 4, 2), (4, 1, 64, 7), (5, 5, 5, 5), (17, 6, 32, 64)]


def find_dependencies(output: Tensor, parameters: Sequence[Tensor]) -> list[bool]:
    """For each parameter, whether it has a nonzero gradient."""
    if not output.requires_grad:
        return [False] * len(parameters)
    return [bool(gradient.any()) for gradient in compute_gradients(output, parameters)]


def apply_mlp(layers: list[nn.Linear], states: Tensor) -> Tensor:
    for layer in layers[:-1]:
        states = linear(states, layer.weight, layer.bias).tanh()
    return linear(states, layers[-1].weight, layers[-1].bias)


def run_forward(agent: nn.Module, states: Tensor) -> tuple[dict[str, Tensor], list[nn.Linear]]:
    """The outputs by name, and the linear layers in the order of their first call."""
    layers: dict[nn.Linear, None] = {}
    for module in agent.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda layer, *_: layers.setdefault(layer))
    outputs = agent(states)
    is_sequence = isinstance(outputs, tuple | list)
    if not (is_sequence and len(outputs) == 4 and all(map(torch.is_tensor, outputs))):
        raise WrongAnswer(f"forward must return four tensors: {', '.join(OUTPUT_NAMES)}.")
    if not layers or any(layer.bias is None for layer in layers):
        raise WrongAnswer("use nn.Linear layers with biases, in attributes or an nn.Sequential.")
    return dict(zip(OUTPUT_NAMES, outputs)), list(layers)


def check_outputs(agent: nn.Module, states: Tensor, action_size: int, hidden_size: int) -> None:
    (row_count, observation_size), parameters = states.shape, list(agent.parameters())
    if not all(parameter.requires_grad for parameter in parameters):
        raise WrongAnswer("a parameter has requires_grad=False, so it would not be trained.")
    initial_outputs, layers = run_forward(agent, states)
    shapes = (row_count, action_size), (action_size,), (row_count,), (row_count,)
    for (name, output), shape in zip(initial_outputs.items(), shapes):
        if output.shape != shape:
            raise WrongAnswer(f"`{name}` must have shape {shape}, not {tuple(output.shape)}.")
    if initial_outputs["log_std"].any():
        raise WrongAnswer("`log_std` must start at 0, which is a standard deviation of 1.")
    if any(not layer.weight.any() for layer in layers if layer.out_features == hidden_size > 32):
        raise WrongAnswer("hidden layers that start at 0 never learn: keep their random weights.")

    for parameter in parameters:  # zero biases or small weights could hide a mistake
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1.5)
    outputs, layers = run_forward(agent, states)
    log_std = outputs.pop("log_std")
    sources = [x for x, used in zip(parameters, find_dependencies(log_std, parameters)) if used]
    if len(sources) != 1 or not is_close(log_std, sources[0].flatten()):
        raise WrongAnswer("`log_std` must be an nn.Parameter of its own, returned as it is.")

    paths = {}
    for name, output in outputs.items():
        is_used = find_dependencies(output, [layer.weight for layer in layers])
        path = paths[name] = [layer for layer, used in zip(layers, is_used) if used]
        widths = [layer.in_features for layer in path]
        if widths != (expected_widths := [observation_size, hidden_size, hidden_size]):
            text = f"the gradient of `{name}` must reach linear layers with input sizes"
            raise WrongAnswer(f"{text} {expected_widths}, not {widths}.")
        head = apply_mlp(path, states)
        candidates = [head] if name == "mean" else list(head.T)
        if not (matches := [x for x in candidates if is_close(output, x)]):
            text = f"`{name}` needs tanh after each hidden layer, and nothing after the last layer."
            raise WrongAnswer(
                format_failure(text, {"states": states}, expected=head, actual=output)
            )
        gradients = (compute_gradients(x, parameters) for x in (output, matches[0]))
        if not all(map(is_close, *gradients)):
            raise WrongAnswer(f"the gradient of `{name}` is wrong: is a tensor detached?")
    if set(paths["mean"]) & {*paths["values"], *paths["vexes"]}:
        raise WrongAnswer("the actor and the critic must not share a layer.")
    if paths["values"][:2] != paths["vexes"][:2]:
        raise WrongAnswer("`values` and `vexes` must share the critic's hidden layers.")
    if is_close(outputs["values"], outputs["vexes"]):
        raise WrongAnswer("`values` and `vexes` are the same output of the critic.")
    if sum(layer.out_features for layer in {paths["values"][2], paths["vexes"][2]}) != 2:
        raise WrongAnswer("the critic must have exactly two outputs.")


def check_agent(answer: Callable) -> None:
    for *sizes, row_count in SHAPES:
        if not isinstance(agent := answer(*sizes), nn.Module):
            raise WrongAnswer("the agent must be a subclass of nn.Module.")
        if set(agent.parameters()) & set(answer(*sizes).parameters()):
            raise WrongAnswer("two agents share their parameters: create the layers in __init__.")
        try:
            check_outputs(agent, torch.randn(row_count, sizes[0]) * row_count**0.5, *sizes[1:])
        except WrongAnswer as error:
            arguments = ", ".join(map(str, sizes))
            inputs = f"MyAgent({arguments}) on states of shape {(row_count, sizes[0])}"
            raise WrongAnswer(f"{error}\n  With {inputs}.") from None
