"""The tests run against the installed wheel."""

import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

COMMAND = Path(sysconfig.get_path("scripts")) / "flcnn"


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def run_command():
    """Returns a function that runs the wheel's command and parses its JSON lines."""

    def run(*arguments):
        command_line = [COMMAND, *map(str, arguments), "--json"]
        process = subprocess.run(command_line, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return [json.loads(line) for line in process.stdout.splitlines()]

    return run


@pytest.fixture(scope="session")
def digits():
    """The first 200 of scikit-learn's digits, as bytes."""
    data = load_digits()
    return (15 * data.images[:200]).astype(np.uint8), data.target[:200]


@pytest.fixture(scope="session")
def class_directories(tmp_path_factory, digits):
    """Three of the digits in class directories, in colour and at many sizes."""
    root = tmp_path_factory.mktemp("digits")
    rng = np.random.default_rng(0)
    for index, (pixels, label) in enumerate(zip(*digits, strict=True)):
        if label < 3:
            tinted = (pixels[..., None] * rng.uniform(0.5, 1, 3)).astype(np.uint8)
            path = root / ["zero", "één", "two"][label] / f"{index}.png"
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(tinted).resize(tuple(rng.integers(20, 60, 2))).save(path)
    return root
