"""Novelty scores, embeddings and heatmaps, and their agreement across interfaces."""

import flcnn
import numpy as np
import onnxruntime
import pytest

SIDE = 32
PATCH_SIDE = 8
RECIPE = """
head = [{{ type = "global-{pooling}-pool" }}]
solver = {solver}
[[units]]
layers = [
  {{ type = "conv", size = 3, channels = {width} }}, {{ type = "relu" }},
  {{ type = "conv", size = 3, channels = {width} }}, {{ type = "relu" }},
]
"""
GRADIENT = '{ type = "gradient", epochs = 6, batch_size = 16 }'
LEAST_SQUARES = '{ type = "least-squares" }'


def create_patch_images(count, seed):
    """Returns gray noise with a red or a green patch, the labels, and the patches' corners."""
    rng = np.random.default_rng(seed)
    images = rng.integers(96, 160, (count, SIDE, SIDE, 1), np.uint8).repeat(3, 3)
    labels = np.arange(count) % 2
    corners = rng.integers(SIDE - PATCH_SIDE + 1, size=(count, 2))
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        image[top : top + PATCH_SIDE, left : left + PATCH_SIDE, label] = 255
    return images, labels, corners


def fit_patches(tmp_path, solver, width, pooling="max"):
    (tmp_path / "recipe.toml").write_text(
        RECIPE.format(solver=solver, width=width, pooling=pooling)
    )
    model = flcnn.Classifier("recipe.toml", precision="f32", val_fraction=0)
    return model.fit(*create_patch_images(60, 0)[:2])


# With 112 channels, the network is large enough that only its head is run for each window.
@pytest.mark.parametrize(
    ("solver", "width", "pooling"),
    [(GRADIENT, 16, "max"), (LEAST_SQUARES, 112, "max"), (LEAST_SQUARES, 112, "average")],
)
def test_heatmaps_peak_on_the_deciding_patch(tmp_path, solver, width, pooling):
    images, _, corners = create_patch_images(10, 1)
    heatmaps = fit_patches(tmp_path, solver, width, pooling).compute_heatmaps(images)
    assert heatmaps.shape == (10, SIDE, SIDE) and heatmaps.min() >= 0 and heatmaps.max() == 1
    peaks = np.stack(np.divmod(heatmaps.reshape(10, -1).argmax(1), SIDE), 1)
    # The two convolutions spread the patch by two pixels.
    assert (abs(peaks - corners - (PATCH_SIDE - 1) / 2) <= PATCH_SIDE / 2 + 2).all()


@pytest.mark.parametrize("recipe", ["flcnn-9", "least-squares"])
def test_novelty_agrees_between_python_the_command_and_onnx(run_command, digits, recipe):
    images, labels = digits
    widths = [8, 8, 8] if recipe == "flcnn-9" else [16, 32]
    model = flcnn.Classifier(recipe, widths=widths, img_size=16, precision="f32", mirror=False)
    model.set_params(epochs=2 if recipe == "flcnn-9" else None).fit(images, labels)
    queries = np.concatenate([images[:6], 255 - images[:2]]).repeat(2, 1).repeat(2, 2)
    novelty = model.predict_novelty(queries)
    assert model.predict_unknown(queries)[6:].all()

    model.save("model.safetensors")
    np.savez("queries.npz", anything=queries)
    records = run_command("predict", "model.safetensors", "queries.npz", "--precision", "f32")
    assert [record["path"] for record in records] == [f"queries.npz/anything#{i}" for i in range(8)]
    assert [int(record["class"]) for record in records] == model.predict(queries).tolist()
    np.testing.assert_allclose([record["novelty"] for record in records], novelty, rtol=1e-6)

    model.export("plain.onnx")
    assert len(onnxruntime.InferenceSession("plain.onnx").get_outputs()) == 1
    run_command("export", "model.safetensors", "-o", "model.onnx", "--novelty")
    inputs = {"image": queries[:, None].astype(np.float32) / 255}
    _, exported = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, novelty, rtol=2e-3)


def test_log_odds_are_linear_in_the_embedding(tmp_path):
    model = fit_patches(tmp_path, GRADIENT, 16)
    images = create_patch_images(40, 1)[0]
    embeddings = model.embed(images)
    assert embeddings.shape == (40, 16)
    log_odds = np.diff(np.log(model.predict_proba(images)))
    design = np.column_stack([embeddings, np.ones(40)])
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, log_odds)[0], log_odds, atol=1e-4)


def test_fit_lists_a_wrong_label(digits):
    images, labels = digits
    is_kept = labels < 3
    labels = labels[is_kept]
    labels[7] = (labels[7] + 1) % 3
    model = flcnn.Classifier("least-squares", widths=[16, 32], img_size=16, folds=4, mirror=False)
    assert model.fit(images[is_kept], labels).label_issues_[0]["path"] == "#7"
