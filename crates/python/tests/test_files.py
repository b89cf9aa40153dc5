"""Output paths, special files, and file names with control characters."""

import os
import shutil
import sys
from pathlib import Path

import flcnn
import pytest

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file names and pipes")


def test_export_never_replaces_a_model_file(digits):
    flcnn.Classifier(**SMALL_PARAMETERS).fit(*digits).save("model")
    os.link("model", "link.onnx")
    expected = Path("model").read_bytes()
    for path in ("model", "link.onnx"):
        with pytest.raises(OSError, match="is in safetensors format"):
            flcnn.load(path).export(path)
        assert Path(path).read_bytes() == expected
    flcnn.load("model").save("model")


def test_extension_of_another_format_is_rejected(digits):
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit(*digits)
    for write, path in [(model.export, "m.tflite"), (model.save, "m.onnx"), (model.save, "m.pkl")]:
        with pytest.raises(OSError, match="names another format"):
            write(path)
        assert not Path(path).exists()


@posix_only
def test_fit_rejects_a_pipe_as_an_image():
    os.mkfifo("pipe.png")
    with pytest.raises(OSError, match="pipe.png: expected a regular file"):
        flcnn.Classifier(**SMALL_PARAMETERS).fit(["pipe.png"] * 2, [0, 1])


@posix_only
def test_warnings_and_exceptions_escape_control_characters(class_directories):
    shutil.copytree(class_directories, "data")
    Path("data/two/\x1b[31m\n.png").touch()
    with pytest.warns(UserWarning) as recorded:
        model = flcnn.Classifier(**SMALL_PARAMETERS).fit("data")
    assert r"two/\u{1b}[31m\n.png" in str(recorded[0].message)
    with pytest.raises(OSError) as raised:
        model.predict(["data/two/\x1b[31m\n.png"])
    assert r"two/\u{1b}[31m\n.png" in str(raised.value)
