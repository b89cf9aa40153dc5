"""Converts a flcnn model file to PyTorch modules with the same layers and weights."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


class Normalize(nn.Module):
    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.mean, self.std = mean.view(-1, 1, 1), std.view(-1, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Flatten(nn.Module):
    """Flattens in row, column, channel order, which needs no copy in channels-last layout."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Branches(nn.ModuleList):
    """Parallel branches on one input, whose outputs are summed or concatenated."""

    def __init__(self, branches: list[nn.Sequential], is_sum: bool) -> None:
        super().__init__(branches)
        self.is_sum = is_sum

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self)
        return sum(others, first) if self.is_sum else torch.cat([first, *others], 1)


def load_modules(path: Path) -> list[nn.Sequential]:
    """Returns one module per unit of the model, followed by its heads."""
    with safe_open(path, "pt") as file:
        model = json.loads(file.metadata()["flcnn"])["model"]
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    parts = []
    for kind in ("units", "heads"):
        for index, part in enumerate(model[kind]):
            nodes = part["graph"]["nodes"]
            for index, node in enumerate(nodes):
                prefix = f"{kind}.{index}.{index}."
                node["tensors"] = {
                    n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)
                }
            parts.append(_build_sequence(nodes, 0, len(nodes)))
    return parts


def _find_dominators(nodes: list[dict[str, Any]], value: int) -> set[int]:
    """Returns the values on every path from the input to `value`."""
    inputs = nodes[value - 1]["inputs"] if value else []
    return {value} | (
        set.intersection(*(_find_dominators(nodes, index) for index in inputs)) if inputs else set()
    )


def _build_sequence(nodes: list[dict[str, Any]], start: int, end: int) -> nn.Sequential:
    """Returns the modules that compute value `end` from value `start`."""
    modules: list[nn.Module] = []
    for before, value in pairwise(
        sorted(index for index in _find_dominators(nodes, end) if index >= start)
    ):
        node = nodes[value - 1]
        if node["layer"]["type"] in ("add", "concat"):
            branches = [_build_sequence(nodes, before, last) for last in node["inputs"]]
            modules.append(Branches(branches, node["layer"]["type"] == "add"))
        else:
            is_flattened = any(isinstance(module, Flatten) for module in modules)
            modules += _build_layer(node["layer"], node["tensors"], is_flattened)
    return nn.Sequential(*modules)


def _build_layer(
    layer: dict[str, Any], tensors: dict[str, Tensor], is_flattened: bool
) -> list[nn.Module]:
    match layer["type"]:
        case "normalize":
            return [Normalize(tensors["mean"], tensors["deviation"])]
        case "conv":
            return _build_convolution(layer, tensors)
        case "dense":
            inputs, outputs = tensors["weights"].shape
            dense = nn.Linear(inputs, outputs, layer["bias"])
            dense.load_state_dict(_build_state_dict(tensors["weights"].T, tensors))
            return [dense] if is_flattened else [Flatten(), dense]
        case "batch-norm":
            norm = (nn.BatchNorm1d if is_flattened else nn.BatchNorm2d)(
                len(tensors["gain"]), layer["epsilon"]
            )
            names = {
                "weight": "gain",
                "bias": "bias",
                "running_mean": "mean",
                "running_var": "variance",
            }
            norm.load_state_dict(
                {name: tensors[stored_name] for name, stored_name in names.items()}
            )
            return [norm]
        case "activation":
            function = layer["function"]
            return [nn.ReLU(inplace=True) if function == "relu" else ACTIVATIONS[function]()]
        case "pool":
            size, stride, before, after = _parse_window(layer)
            assert before == after, "PyTorch pads a pool equally on both sides"
            if layer["kind"] == "max":
                return [nn.MaxPool2d(size, stride, before)]
            return [nn.AvgPool2d(size, stride, before, count_include_pad=False)]
        case "dropout":
            return [nn.Dropout(layer["rate"])]
    raise ValueError(f"no PyTorch equivalent for layer {layer}")


def _build_convolution(layer: dict[str, Any], tensors: dict[str, Tensor]) -> list[nn.Module]:
    size, stride, before, after = _parse_window(layer)
    weights = tensors["weights"].permute(3, 2, 0, 1)
    groups, is_symmetric = layer["groups"], before == after
    inputs, padding = weights.shape[1] * groups, before if is_symmetric else 0
    conv = nn.Conv2d(inputs, layer["channels"], size, stride, padding, 1, groups, layer["bias"])
    conv.load_state_dict(_build_state_dict(weights, tensors))
    return (
        [conv] if is_symmetric else [nn.ZeroPad2d((before[1], after[1], before[0], after[0])), conv]
    )


def _build_state_dict(weights: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"weight": weights} | ({"bias": tensors["bias"]} if "bias" in tensors else {})


def _parse_window(layer: dict[str, Any]) -> list[tuple[int, int]]:
    rows, columns = layer["window"]["rows"], layer["window"]["columns"]
    return [(rows[key], columns[key]) for key in ("size", "stride", "before", "after")]


def freeze_modules(parts: list[nn.Sequential]) -> nn.Sequential:
    """Chains `parts` for inference, with each batch norm folded into its convolution."""
    modules: list[nn.Module] = []
    for module in (module for part in parts for module in part.eval()):
        if isinstance(module, nn.BatchNorm2d) and isinstance(modules[-1], nn.Conv2d):
            modules[-1] = fuse_conv_bn_eval(modules[-1], module)
        elif isinstance(module, Branches):
            modules.append(
                Branches(
                    [freeze_modules([nn.Sequential(*b.children())]) for b in module], module.is_sum
                )
            )
        else:
            modules.append(module)
    return nn.Sequential(*modules).eval().requires_grad_(False)


def convert_to_channels_last(module: nn.Module) -> nn.Module:
    for weights in module.parameters():
        if weights.dim() == 4:
            weights.data = weights.data.to(memory_format=torch.channels_last)
    return module
