"""Times `flcnn train DATA` against the standard baseline: fine-tuning in PyTorch.

Both train on the same split, and are scored on the test images or else on the validation images.
A dataset without a test split needs --val-fraction, since flcnn would cross-validate it.
flcnn's time covers the whole command, with an empty image cache. PyTorch's excludes Python's
startup, imports and loading the weights. Neither includes a download. PyTorch decodes each image
once, and runs channels-last with a fused optimizer, in the faster of f32 and bf16.
"""

import argparse
import csv
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import flcnn_cli
import peers
import timm
import torch
from backbones import MEAN, STD
from peers import TorchSetting
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2.functional import resize

WEIGHTS = "convnext_tiny.fb_in22k"
BATCH_SIZE = 32
# The new classifier learns this many times faster than the pretrained layers.
CLASSIFIER_LR_FACTOR = 10


def load_images(directory: Path, rows: list[dict[str, str]], side: int) -> Tensor:
    def read(row: dict[str, str]) -> Tensor:
        return resize(decode_image(str(directory / row["path"]), ImageReadMode.RGB), [side, side])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return torch.stack(list(pool.map(read, rows)))


def compute_logits(model: torch.nn.Module, setting: TorchSetting, images: Tensor) -> Tensor:
    with setting.autocast():
        return model(((images / 255 - MEAN) / STD).to(memory_format=torch.channels_last))


@cache
def load_pretrained_network() -> torch.nn.Module:
    return timm.create_model(WEIGHTS, pretrained=True, num_classes=0)


def create_network(class_count: int) -> torch.nn.Module:
    model = deepcopy(load_pretrained_network())
    model.reset_classifier(class_count)
    return model.to(memory_format=torch.channels_last)


def select_fastest_setting(side: int) -> TorchSetting:
    model = create_network(2)
    images = torch.zeros(4, 3, side, side)

    def step(setting: TorchSetting) -> None:
        torch.autograd.backward(compute_logits(model, setting, images).sum())

    settings = [TorchSetting(bf16, compiled=False) for bf16 in (False, True)]
    return max(settings, key=lambda setting: peers.measure_call_rate(partial(step, setting), 2))


def fine_tune(
    directory: Path, rows: list[dict[str, str]], setting: TorchSetting, options: argparse.Namespace
) -> float:
    """Returns the accuracy after AdamW with a one-cycle learning rate schedule."""
    classes = sorted({row["label"] for row in rows})
    evaluation_split = "test" if any(row["split"] == "test" for row in rows) else "val"
    split_rows = [
        [row for row in rows if row["split"] == split] for split in ("train", evaluation_split)
    ]
    train, evaluation_images = (load_images(directory, part, options.side) for part in split_rows)
    labels, evaluation_labels = (
        torch.tensor([classes.index(row["label"]) for row in part]) for part in split_rows
    )
    model = create_network(len(classes))
    max_shift = options.side // 16
    parameters = dict(model.named_parameters())
    classifier = [parameters.pop(name) for name in ("head.fc.weight", "head.fc.bias")]
    groups = [{"params": list(parameters.values())}, {"params": classifier}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    peak_rates = [options.lr, CLASSIFIER_LR_FACTOR * options.lr]
    steps = options.epochs * (len(train) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rates, total_steps=steps)
    for _ in range(options.epochs):
        for batch in torch.randperm(len(train)).split(BATCH_SIZE)[: len(train) // BATCH_SIZE]:
            images = train[batch].roll(
                torch.randint(-max_shift, max_shift + 1, (2,)).tolist(), (2, 3)
            )
            if options.mirror:
                images[::2] = images[::2].flip(3)
            loss = torch.nn.functional.cross_entropy(
                compute_logits(model, setting, images), labels[batch]
            )
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        predictions = [
            compute_logits(model.eval(), setting, part).argmax(1)
            for part in evaluation_images.split(BATCH_SIZE)
        ]
    return float((torch.cat(predictions) == evaluation_labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help="class directories, optionally in split directories"
    )
    parser.add_argument("--side", type=int, default=160, help="PyTorch's input size")
    parser.add_argument("--epochs", type=int, default=4, help="PyTorch's epochs")
    parser.add_argument("--lr", type=float, default=2e-4, help="PyTorch's peak learning rate")
    parser.add_argument("--mirror", action="store_true", help="flip PyTorch's images")
    parser.add_argument("--val-fraction", type=float, help="passed to flcnn")
    options = parser.parse_args()
    peers.restart_with_environment({})
    flcnn_cli.build_binaries()
    peers.configure_torch(os.cpu_count() or 1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["FLCNN_CACHE"] = scratch_directory
        run = Path(scratch_directory) / "run"
        hold_out = ["--val-fraction", options.val_fraction] if options.val_fraction else []
        result = flcnn_cli.run_json("train", options.directory, *hold_out, "-o", run)
        with (run / "split.csv").open() as file:
            rows = list(csv.DictReader(file))
    accuracy = result["test_accuracy"] or result["val_accuracy"]
    flcnn_seconds = result["seconds"]
    print(*result["notes"], sep="\n")
    peak_megabytes = result["peak_memory_bytes"] / 1e6
    print(
        f"flcnn {accuracy:.2%} in {flcnn_seconds:.0f} s and {peak_megabytes:.0f} MB;",
        f"{result['validation']} accuracy {result['val_accuracy']:.2%}",
        flush=True,
    )
    setting = select_fastest_setting(options.side)
    start_time = time.perf_counter()
    accuracy = fine_tune(options.directory, rows, setting, options)
    peer_seconds = time.perf_counter() - start_time
    print(
        f"PyTorch, {setting}: {accuracy:.2%} in {peer_seconds:.0f} s,",
        f"or {peer_seconds / flcnn_seconds:.2f} times as long",
    )


if __name__ == "__main__":
    main()
