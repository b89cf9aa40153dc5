"""Compares pretrained units with timm: their features, and the time from files to a fitted head.

Both fit a ridge head with the same penalty, on the same split. flcnn's time covers the whole
command, with an empty image cache. PyTorch's excludes Python's startup and imports. It uses the
faster of f32 and bf16, and is compiled if that lowers its total time.
"""

import argparse
import csv
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import flcnn_cli
import numpy as np
import peers
import timm
import torch
from peers import TorchSetting
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import DataLoader
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2.functional import resize

BATCH_SIZE = 16
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@dataclass(frozen=True)
class Backbone:
    timm_name: str
    image_side: int
    normalizes_features: bool = False


BACKBONES = {
    "resnet18": Backbone("resnet18.a1_in1k", 224),
    "resnet50": Backbone("resnet50.a1_in1k", 224),
    "convnext-tiny": Backbone("convnext_tiny.fb_in22k", 160, normalizes_features=True),
    "mobilenetv3-large": Backbone("mobilenetv3_large_100.ra_in1k", 224),
    "mobilenetv3-small": Backbone("mobilenetv3_small_100.lamb_in1k", 224),
}


class PooledFeatures(nn.Module):
    """The features that the head of the recipe `name` is fitted on."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = create_network(name)
        fold_batch_norms(self.network)
        norm = nn.LayerNorm(self.network.num_features, eps=1e-6, elementwise_affine=False)
        self.norm = norm if BACKBONES[name].normalizes_features else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.network.forward_features(images).mean((2, 3)))


def create_network(name: str) -> nn.Module:
    return timm.create_model(BACKBONES[name].timm_name, pretrained=True, num_classes=0).eval()


def fold_batch_norms(network: nn.Module) -> None:
    """Folds each batch norm into the preceding convolution, and keeps its activation, if any."""
    for module in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, getattr(norm, "act", nn.Identity()))


def load_images(name: str, paths: list[Path]) -> Tensor:
    size = [BACKBONES[name].image_side] * 2
    images = [resize(decode_image(str(path), ImageReadMode.RGB), size) for path in paths]
    return ((torch.stack(images) / 255 - MEAN) / STD).to(memory_format=torch.channels_last)


def compare_features(name: str, run: Path, paths: list[Path], scratch_directory: Path) -> None:
    """Compares on lossless files of the input size, so that both sides read the same pixels."""
    side = BACKBONES[name].image_side
    files = [scratch_directory / f"{index}.png" for index in range(len(paths))]
    for path, file in zip(paths, files, strict=True):
        Image.open(path).convert("RGB").resize((side, side)).save(file)
    expected = (
        create_network(name)
        .forward_features(load_images(name, files))
        .permute(0, 2, 3, 1)
        .flatten(1)
        .numpy()
    )
    for precision in ["f32", "auto"]:
        features_path = scratch_directory / f"{precision}.npy"
        flcnn_cli.run_binary(
            "flcnn", "predict", run, *files, "--features", features_path, "--precision", precision
        )
        error = np.linalg.norm(np.load(features_path) - expected) / np.linalg.norm(expected)
        print(f"{name}: features at {precision} differ from timm's by {error:.1e} of their norm")


def create_extractor(name: str, setting: TorchSetting) -> Callable[[Tensor], Tensor]:
    model = setting.prepare(PooledFeatures(name).eval())

    def features(images: Tensor) -> Tensor:
        # A smaller final batch would trigger recompilation.
        padded = (
            images
            if len(images) == BATCH_SIZE or not setting.compiled
            else images[torch.arange(BATCH_SIZE) % len(images)]
        )
        with setting.autocast():
            return model(padded)[: len(images)].float()

    return features


def select_fastest_setting(name: str, paths: list[Path]) -> TorchSetting:
    """Estimates the total time of each setting from its warmup and its rate on one batch."""
    images = load_images(name, paths[:BATCH_SIZE])
    seconds: dict[TorchSetting, float] = {}

    def measure(setting: TorchSetting) -> None:
        start_time = time.perf_counter()
        workload = partial(create_extractor(name, setting), images)
        workload()
        warmup_seconds = time.perf_counter() - start_time
        rate = BATCH_SIZE * peers.measure_call_rate(workload, 2)
        print(
            f"{name}: PyTorch in {setting} is ready in {warmup_seconds:.1f} s,",
            f"for {rate:.1f} images/s",
        )
        seconds[setting] = warmup_seconds + len(paths) / rate

    for bf16 in (False, True):
        measure(TorchSetting(bf16, compiled=False))
    measure(TorchSetting(min(seconds, key=seconds.__getitem__).bf16, compiled=True))
    return min(seconds, key=seconds.__getitem__)


def fit_peer(
    name: str, paths: list[Path], rows: list[dict[str, str]], penalty: float, setting: TorchSetting
) -> float:
    """Fits a ridge head on PyTorch features, and returns its validation accuracy."""
    model = create_extractor(name, setting)
    batches = DataLoader(paths, BATCH_SIZE, collate_fn=partial(load_images, name))
    features = torch.cat([model(batch) for batch in batches])
    classes = sorted({row["label"] for row in rows})
    labels = torch.tensor([classes.index(row["label"]) for row in rows])
    train = torch.tensor([row["split"] == "train" for row in rows])
    variances = features[train].var(0)
    features = (features - features[train].mean(0)) / (variances + variances.mean() / 100).sqrt()
    h, targets = features[train], torch.nn.functional.one_hot(labels[train]).float()
    gram = h.T @ h + penalty * len(h) * torch.eye(h.shape[1])
    weights = torch.cholesky_solve(h.T @ targets, torch.linalg.cholesky(gram))
    scores = features[~train] @ weights + targets.mean(0)
    return float((scores.argmax(1) == labels[~train]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="class directories of photos")
    parser.add_argument("--models", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    arguments = parser.parse_args()
    peers.restart_with_environment({})
    flcnn_cli.build_binaries()
    peers.configure_torch(os.cpu_count() or 1)
    torch.set_grad_enabled(False)
    for name in arguments.models:
        create_network(name)
        with tempfile.TemporaryDirectory() as scratch_directory:
            os.environ["FLCNN_CACHE"] = scratch_directory
            run = Path(scratch_directory) / "run"
            start_time = time.perf_counter()
            result = flcnn_cli.run_json(
                "train", arguments.directory, "--recipe", name, "--val-fraction", 0.2, "-o", run
            )
            flcnn_seconds = time.perf_counter() - start_time
            print(f"{name}: flcnn {result['val_accuracy']:.2%} in {flcnn_seconds:.1f} s")
            with (run / "split.csv").open() as file:
                rows = list(csv.DictReader(file))
            paths = [arguments.directory / row["path"] for row in rows]
            setting = select_fastest_setting(name, paths)
            start_time = time.perf_counter()
            penalty = result["units"][0]["ridge"]["penalty"]
            accuracy = fit_peer(name, paths, rows, penalty, setting)
            peer_seconds = time.perf_counter() - start_time
            print(
                f"{name}: PyTorch {accuracy:.2%} in {peer_seconds:.1f} s;",
                f"flcnn is {peer_seconds / flcnn_seconds:.2f}x",
            )
            compare_features(name, run, paths[::400], Path(scratch_directory))


if __name__ == "__main__":
    main()
