"""Runs the flcnn binaries as subprocesses for the benchmarks."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
RECIPES = ROOT / "bench" / "recipes"
FIXTURES = ROOT / "crates" / "flcnn" / "tests" / "fixtures"
BINARIES = Path(os.environ.get("FLCNN_BINARIES", ROOT / "target" / "release"))


def build_binaries(*options: str) -> None:
    """Builds the binaries, unless FLCNN_BINARIES names a directory that contains them."""
    if "FLCNN_BINARIES" not in os.environ:
        command = ["cargo", "build", "--release", "--quiet", "--bins", "--examples", *options]
        subprocess.run(command, cwd=ROOT, check=True)


def start_binary(
    binary: str, *arguments: object, launcher: Sequence[str] = ()
) -> subprocess.Popen[str]:
    # The allocator settings apply only to the peers.
    env = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    # Keep temporary benchmark data out of the user's cache.
    if "FLCNN_CACHE" not in env:
        env["FLCNN_CACHE_LIMIT"] = "0"
    if "cuda" not in arguments:
        env["CUDA_VISIBLE_DEVICES"] = ""
    command = [str(part) for part in (*launcher, BINARIES / binary, *arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=env)


def wait_for_output(process: subprocess.Popen[str]) -> str:
    output, errors = process.communicate()
    if process.returncode != 0:
        raise RuntimeError(f"{process.args!r} failed:\n{errors}")
    return output


def run_binary(binary: str, *arguments: object) -> str:
    return wait_for_output(start_binary(binary, *arguments))


def run_json(*arguments: object) -> Any:
    """Runs the flcnn command with `--json` and returns the parsed output."""
    return json.loads(run_binary("flcnn", *arguments, "--json"))


def run_probe(*arguments: object) -> float:
    return float(run_binary("flcnn-probe", *arguments))


def write_random_images(
    directory: Path, image_count: int, shape: tuple[int, int, int], class_count: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Writes class directories of random images, and returns their pixels and labels."""
    height, width, channels = shape
    images = np.random.default_rng(0).integers(0, 256, (image_count, *shape), dtype=np.uint8)
    labels = np.arange(image_count, dtype=np.int64) % class_count
    header = f"{'P5' if channels == 1 else 'P6'} {width} {height} 255\n".encode()
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        (directory / str(label) / f"{index}.pnm").write_bytes(header + image.tobytes())
    return images, labels
