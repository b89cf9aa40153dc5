"""Checks that ten f32 steps from identical weights give the same weights as PyTorch.

Every stage of each recipe is checked, with each optimizer that both have. The data is one batch,
so ten epochs are ten steps and the order of the images does not matter.
"""

import copy
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import flcnn_cli
import torch
import torch_reference
from torch import Tensor, nn

STEP_COUNT = 10
SMOOTHING = 0.1
MAX_LOSS_ERROR = 1e-3
# Weights are compared relative to the norm of their update. A value that rounding puts on the
# other side of a ReLU or a maximum changes a gradient, and later steps amplify that. So PyTorch is
# also compared with itself, on inputs with noise of the size of Winograd's rounding error.
# Whether that happens in one run is random, so the control is the worst of several.
CONTROL_COUNT = 5
NOISE = 3e-6
MAX_WEIGHT_ERROR = 1e-3
MAX_CONTROL_ERROR_RATIO = 3

Groups = list[dict[str, object]]
OPTIMIZERS: dict[str, tuple[str, float, Callable[[Groups], torch.optim.Optimizer]]] = {
    "adam": ('type = "adam", lr = 1e-4', 0, lambda groups: torch.optim.Adam(groups, 1e-4)),
    "adamw": ('type = "adam", lr = 1e-4', 0.5, lambda groups: torch.optim.AdamW(groups, 1e-4)),
    "sgd": (
        'type = "sgd", lr = 0.003, momentum = 0.9, nesterov = true',
        0.01,
        lambda groups: torch.optim.SGD(groups, 0.003, 0.9, nesterov=True),
    ),
}


def make_deterministic(recipe: str, optimizer: str) -> str:
    """Returns `recipe` without dropout and augmentation, and with `optimizer`."""
    settings, decay, _ = OPTIMIZERS[optimizer]
    recipe = re.sub(r'\{ type = "dropout".*?\},', "", recipe)
    recipe = re.sub(r"\[(augment|solver)\]\n(.+\n)*", "", recipe)
    solver = f'[solver]\ntype = "gradient"\nschedule = "constant"\nlabel_smoothing = {SMOOTHING}\n'
    return f"{recipe}\n{solver}optimizer = {{ {settings}, weight_decay = {decay} }}\n"


def flatten_parameters(parts: Iterable[nn.Module]) -> Tensor:
    return torch.cat(
        [weights.detach().flatten() for part in parts for weights in part.parameters()]
    )


def train_reference(network: nn.Module, optimizer: str, x: Tensor, labels: Tensor) -> list[float]:
    _, decay, create_optimizer = OPTIMIZERS[optimizer]
    groups: Groups = [
        {"params": [p for p in network.parameters() if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in network.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    torch_optimizer, losses = create_optimizer(groups), []
    for _ in range(STEP_COUNT):
        torch_optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(x), labels, label_smoothing=SMOOTHING)
        torch.autograd.backward(loss)
        torch_optimizer.step()
        losses.append(loss.item())
    return losses


def compare_training(
    name: str, recipe: str, optimizer: str, end_to_end: bool, directory: Path
) -> bool:
    images, labels = flcnn_cli.write_random_images(directory / "data", 60, (24, 32, 3), 10)
    (directory / "recipe.toml").write_text(make_deterministic(recipe, optimizer))
    options = ["--recipe", directory / "recipe.toml", "--val-fraction", 0, "--precision", "f32"]
    options += ["--end-to-end"] * end_to_end
    flcnn_cli.run_json(
        "train", directory / "data", *options, "--epochs", 0, "-o", directory / "start"
    )
    result = flcnn_cli.run_json(
        "train", directory / "data", *options, "--epochs", STEP_COUNT, "-o", directory / "end"
    )

    has_agreed = True
    for frozen_unit_count, stage in enumerate(result["units"]):
        file = f"stage-{frozen_unit_count + 1}.safetensors"
        start, end = (
            torch_reference.load_modules(directory / "start" / file)[frozen_unit_count:],
            torch_reference.load_modules(directory / "end" / file),
        )
        x = torch_reference.freeze_modules(end[:frozen_unit_count])(
            torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        )
        initial_weights, targets = flatten_parameters(start), torch.from_numpy(labels)
        controls = [copy.deepcopy(start) for _ in range(CONTROL_COUNT)]
        losses = train_reference(nn.Sequential(*start), optimizer, x, targets)
        for control in controls:
            noisy = x + NOISE * x.std() * torch.randn_like(x)
            train_reference(nn.Sequential(*control), optimizer, noisy, targets)

        pairs = zip(stage["epochs"], losses, strict=True)
        loss_error = max(abs(epoch["loss"] / loss - 1) for epoch, loss in pairs)
        update_norm = (flatten_parameters(start) - initial_weights).norm()
        error, *errors = (
            float((flatten_parameters(p) - flatten_parameters(start)).norm() / update_norm)
            for p in (end[frozen_unit_count:], *controls)
        )
        control_error = max(errors)
        is_close = loss_error <= MAX_LOSS_ERROR and error <= max(
            MAX_WEIGHT_ERROR, MAX_CONTROL_ERROR_RATIO * control_error
        )
        stage_name = "end to end" if end_to_end else f"stage {frozen_unit_count + 1}"
        print(
            f"{name:11}{optimizer:6}{stage_name:11}loss {losses[0]:.3f} to {losses[-1]:.3f}, "
            f"error {loss_error:.0e}; weights error {error:.0e} (control {control_error:.0e})",
            "ok" if is_close else "DIFFERS",
        )
        has_agreed &= is_close
    return has_agreed


def main() -> None:
    flcnn_cli.build_binaries()
    torch.manual_seed(0)
    recipes = {
        "flcnn-9": (flcnn_cli.ROOT / "examples" / "plain-9.toml").read_text(),
        "all-layers": (flcnn_cli.FIXTURES / "all-layers.toml").read_text(),
    }
    has_agreed = True
    for name, recipe in recipes.items():
        for optimizer in OPTIMIZERS:
            for end_to_end in (True, False):
                with tempfile.TemporaryDirectory() as directory:
                    has_agreed &= compare_training(
                        name, recipe, optimizer, end_to_end, Path(directory)
                    )
    sys.exit(0 if has_agreed else 1)


if __name__ == "__main__":
    main()
