"""Writes the fixtures of the importers: tiny timm models, and timm's features of one image each."""

import json
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models import mobilenetv3
from torch import Tensor, nn

FIXTURES = Path(__file__).parents[1] / "crates/flcnn/tests/fixtures"
MODEL_ARGUMENTS: dict[str, dict[str, Any]] = {
    "resnet-basic": {"layers": [2, 1, 1, 1], "channels": [3, 4, 5, 6]},
    "resnet-bottleneck": {
        "layers": [1, 2, 1, 1],
        "channels": [2, 2, 3, 3],
        "cardinality": 2,
        "base_width": 64,
    },
    "resnet-deep": {"layers": [1, 1, 1, 1], "channels": [2, 2, 3, 3], "stem_width": 3},
    "convnext-linear": {"depths": [1, 1, 2, 1], "dims": [5, 6, 8, 18]},
    "convnext-conv": {
        "depths": [2, 1, 1, 1],
        "dims": [4, 5, 6, 7],
        "kernel_sizes": [7, 5, 3, 3],
        "conv_bias": False,
        "ls_init_value": None,
    },
    "mobilenetv3-large": {},
    "mobilenetv3-small": {},
}
NORMALIZATION = {"mean": [0.5, 0.4, 0.6], "std": [0.5, 0.3, 0.4]}
# For each family: the weights, the architecture, and the image's height and width.
CASES = {
    "resnet": [
        ("resnet-basic", "resnet34", 45, 70),
        ("resnet-basic", "resnetblur18", 45, 70),
        ("resnet-bottleneck", "resnetblur50", 45, 70),
        ("resnet-bottleneck", "resnetaa50", 32, 64),
        ("resnet-deep", "resnet50d", 45, 70),
        ("resnet-deep", "resnetaa50d", 32, 64),
    ],
    "convnext": [
        ("convnext-linear", "convnext_tiny", 64, 64),
        ("convnext-linear", "convnext_tiny", 45, 70),
        ("convnext-conv", "convnext_nano", 71, 95),
    ],
    "mobilenetv3": [
        ("mobilenetv3-large", "mobilenetv3_large_100", 64, 64),
        ("mobilenetv3-large", "mobilenetv3_large_100", 45, 70),
        ("mobilenetv3-small", "mobilenetv3_small_100", 45, 70),
    ],
}


def create_narrow_mobilenet(architecture: str) -> nn.Module:
    """Keeps timm's blocks, with fewer channels than its arguments can select."""
    decode_blocks = mobilenetv3.decode_arch_def

    def decode_narrow_blocks(*args: object, **kwargs: object) -> list[list[dict[str, Any]]]:
        stages = decode_blocks(*args, **kwargs)
        for block in chain.from_iterable(stages):
            if "exp_ratio" in block:
                block["exp_ratio"] = 1
        return stages

    def reduce_channels(channel_count: float, **_: object) -> int:
        return min(int(channel_count) // 16 + 3, 18)

    with patch.multiple(
        mobilenetv3, decode_arch_def=decode_narrow_blocks, round_channels=reduce_channels
    ):
        model = timm.create_model(architecture)
    model.conv_head = nn.Conv2d(model.num_features, 2, 1)
    model.classifier = nn.Linear(2, 2)
    return model


def create_model(weights: str, architecture: str) -> nn.Module:
    if architecture.startswith("mobilenetv3"):
        return create_narrow_mobilenet(architecture)
    return timm.create_model(architecture, num_classes=2, **MODEL_ARGUMENTS[weights])


def create_image(height: int, width: int) -> Tensor:
    pixels = (torch.arange(height * width * 3) ** 2 % 251).view(1, height, width, 3) / 255
    pixels = (pixels - torch.tensor(NORMALIZATION["mean"])) / torch.tensor(NORMALIZATION["std"])
    return pixels.permute(0, 3, 1, 2)


def write_deep_stem_weights() -> None:
    torch.manual_seed(0)
    tensors = create_model("resnet-deep", "resnet50d").state_dict()
    for tensor in tensors.values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.0)
    save_file(tensors, FIXTURES / "resnet-deep.safetensors")


def write_random_weights(weights: str, architecture: str) -> None:
    """Initializes every parameter so that it affects the features."""
    torch.manual_seed(0)
    model = create_model(weights, architecture)
    for name, tensor in model.named_parameters():
        if tensor.dim() > 1:
            nn.init.kaiming_normal_(tensor)
        elif name.endswith("bias"):
            tensor.uniform_(-0.5, 0.5)
        else:
            tensor.uniform_(0.5, 1.5)
        # With a small variance, the result of ConvNeXt's first layer norm depends on its epsilon.
        if name.startswith("stem.0."):
            tensor.mul_(0.01)
    # Measured batch norm statistics keep the signal from vanishing with depth.
    torch.optim.swa_utils.update_bn([create_image(191, 193)], model)
    save_file(model.state_dict(), FIXTURES / f"{weights}.safetensors")


def compute_case(weights: str, architecture: str, height: int, width: int) -> dict[str, Any]:
    model = create_model(weights, architecture).eval()
    model.load_state_dict(load_file(FIXTURES / f"{weights}.safetensors"))
    features = model.forward_features(create_image(height, width)).permute(0, 2, 3, 1).flatten()
    return {
        "weights": f"{weights}.safetensors",
        "config": {
            "architecture": architecture,
            "model_args": MODEL_ARGUMENTS[weights],
            "pretrained_cfg": NORMALIZATION,
        },
        "size": [height, width],
        "features": [float(f"{value:.7g}") for value in features.tolist()],
    }


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    write_deep_stem_weights()
    for weights, architecture in {case[:2] for case in CASES["convnext"] + CASES["mobilenetv3"]}:
        write_random_weights(weights, architecture)
    for family, cases in CASES.items():
        lines = ",\n".join(json.dumps(compute_case(*case)) for case in cases)
        (FIXTURES / f"{family}-variants.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
