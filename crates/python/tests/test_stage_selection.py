"""Which stage becomes the fitted model."""

from pathlib import Path

import flcnn

UNTRAINED_LAST_HEAD = """
solver = { type = "least-squares" }

[[units]]
layers = [{ type = "conv", size = 3, channels = 8 }, { type = "relu" }]

[[units]]
solver = { type = "gradient", epochs = 0 }
"""


def test_clearly_worse_stage_is_reported_and_is_not_the_model(digits):
    images, labels = digits
    Path("recipe.toml").write_text(UNTRAINED_LAST_HEAD)
    model = flcnn.Classifier(recipe="recipe.toml", val_fraction=0.25).fit(images, labels)
    assert model.stages_[1]["val_accuracy"] < 0.5
    assert model.score(images, labels) > 0.8
    assert any("stage 2 validates clearly worse than stage 1" in note for note in model.notes_)
