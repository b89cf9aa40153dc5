"""ONNX Runtime reproduces flcnn's probabilities from the same files."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "crates/flcnn/tests/fixtures"
SHORT_RUN_OPTIONS = ["--epochs", 1, "--img-size", "24x32"]
CASES = {
    **{
        path.stem: ["--recipe", path, *SHORT_RUN_OPTIONS]
        for path in sorted(ROOT.glob("examples/*.toml"))
    },
    "all layers": ["--recipe", FIXTURES / "all-layers.toml", "--epochs", 1],
    "depthwise": ["--recipe", FIXTURES / "depthwise.toml", "--epochs", 1],
    "both solvers": ["--recipe", FIXTURES / "mixed.toml"],
    "auto by gradient": ["--widths", "16,16,16", *SHORT_RUN_OPTIONS],
    "auto by least squares": [],
    "a head within a unit": ["--recipe", FIXTURES / "closed-form.toml"],
    "fine-tuned": ["--recipe", "fast", "--fine-tune", 1, "--epochs", 1],
    "paper-signs-elm": ["--recipe", "paper-signs-elm"],
    "resnet": ["--from", FIXTURES / "resnet-bottleneck.safetensors", "--img-size", 64],
}


# One 1×1 max pool: the model's features are its resized pixels.
IDENTITY_RECIPE = """
standardize = false
solver = { type = "gradient", epochs = 0 }
[[units]]
layers = [{ type = "max-pool", size = 1 }]
"""


def export_session(run_command):
    run_command("export", "run", "--output", "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx")


def read_metadata(session, key):
    return json.loads(session.get_modelmeta().custom_metadata_map[key])


def read_resized(path, session):
    """Preprocesses the image at `path` as the deployment guide does."""
    shape = read_metadata(session, "preprocessing")["shape"]
    image = Image.open(path).convert("RGB" if shape["channels"] == 3 else "L")
    return image.resize((shape["width"], shape["height"]), Image.Resampling.BILINEAR)


def assert_export_matches(run_command, data_directory):
    session = export_session(run_command)
    classes = read_metadata(session, "classes")
    images = {path.name: read_resized(path, session) for path in Path(data_directory).glob("*/*")}
    for name, image in images.items():
        image.save(name)
    options = ["--precision", "f32", "--top-k", len(classes)]
    predictions = run_command("predict", "run", *images, *options)
    by_class = [{top["class"]: top["probability"] for top in row["top"]} for row in predictions]
    expected = np.array([[row[name] for name in classes] for row in by_class])
    assert np.ptp(expected, axis=0).max() > 1e-3, "the probabilities must depend on the image"
    pixels = np.stack([np.atleast_3d(images[row["path"]]) for row in predictions])
    pixels = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    assert np.abs(session.run(["probabilities"], {"image": pixels})[0] - expected).max() <= 1e-4


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_export_matches_predictions(run_command, class_directories, options):
    run_command("train", class_directories, *options, "-o", "run")
    assert_export_matches(run_command, class_directories)


def test_grayscale_export_matches_predictions(run_command, digits):
    for index, (pixels, label) in enumerate(zip(*digits, strict=True)):
        Path(f"gray/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"gray/{label}/{index}.png")
    backbone = FIXTURES / "resnet-basic.safetensors"
    run_command("train", "gray", "--from", backbone, "--img-size", 32, "-o", "run")
    assert_export_matches(run_command, "gray")


@pytest.mark.parametrize("size", ["12x16", "70x90"])
def test_documented_resizing_gives_the_same_pixels(run_command, class_directories, size):
    Path("identity.toml").write_text(IDENTITY_RECIPE)
    options = ["--recipe", "identity.toml", "--img-size", size, "-o", "run"]
    run_command("train", class_directories, *options)
    session = export_session(run_command)
    options = ["--features", "pixels.npy", "--precision", "f32"]
    predictions = run_command("predict", "run", class_directories, *options)
    expected = np.stack([np.ravel(read_resized(row["path"], session)) for row in predictions])
    difference = np.abs(np.rint(255 * np.load("pixels.npy")) - expected)
    # Pillow uses the same filter with different fixed-point rounding.
    assert difference.max() <= 1
    assert difference.mean() < 0.25
