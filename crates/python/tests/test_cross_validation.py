"""The parameter `folds`."""

import flcnn
import pytest

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}


def test_last_stage_has_the_out_of_fold_score(digits):
    model = flcnn.Classifier(**SMALL_PARAMETERS, folds=2).fit(*digits)
    assert model.stages_[-1]["val"]["images"] == len(digits[1])
    assert model.stages_[-1]["val_accuracy"] > 0.5
    assert any("2-fold cross-validation" in note for note in model.notes_)


def test_one_fold_is_an_error(digits):
    with pytest.raises(ValueError, match="folds"):
        flcnn.Classifier(folds=1).fit(*digits)
