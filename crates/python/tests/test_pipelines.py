"""`set_output` and metadata routing, in scikit-learn's meta-estimators."""

import pickle

import flcnn
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.metadata_routing import UNCHANGED

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}


@pytest.fixture
def metadata_routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    "container, expected_type",
    [("default", np.ndarray), ("pandas", pd.DataFrame), ("polars", pl.DataFrame)],
)
def test_set_output_selects_the_container(container, expected_type, digits):
    images, labels = digits
    expected = flcnn.Classifier(**SMALL_PARAMETERS).fit_transform(images, labels)
    pipeline = make_pipeline(flcnn.Classifier(**SMALL_PARAMETERS), RidgeClassifier())
    pipeline = clone(pipeline.set_output(transform=container).set_output(transform=None))
    assert pipeline.fit(images, labels).score(images, labels) > 0.9
    features = pipeline[:-1].transform(images)
    assert isinstance(features, expected_type) and np.array_equal(features, expected)
    feature_names = pipeline[:-1].get_feature_names_out().tolist()
    assert feature_names == [f"classifier{index}" for index in range(expected.shape[1])]
    if container != "default":
        assert pipeline[-1].feature_names_in_.tolist() == feature_names


def test_global_output_config_applies_and_keeps_the_index(digits):
    images = pd.Series(list(digits[0]), index=range(1000, 1200))
    model = flcnn.Classifier(**SMALL_PARAMETERS)
    with pytest.raises(NotFittedError):
        model.get_feature_names_out()
    with config_context(transform_output="pandas"):
        assert model.fit_transform(images, digits[1]).index.equals(images.index)
        assert isinstance(model.set_output(transform="default").transform(images), np.ndarray)
    with pytest.raises(ValueError, match="found 'arrow'"):
        model.set_output(transform="arrow").transform(images)


def test_pipeline_routes_sample_weight_to_score(digits, metadata_routing):
    images, labels = digits
    pipeline = make_pipeline(flcnn.Classifier(**SMALL_PARAMETERS)).fit(images, labels)
    weights = np.arange(len(labels)) < 50
    targets = np.where(weights, pipeline.predict(images), -1)
    assert pipeline.score(images, targets) == 0.25
    with pytest.raises(UnsetMetadataPassedError):
        pipeline.score(images, targets, sample_weight=weights)
    pipeline[-1].set_score_request(sample_weight=True).set_score_request(sample_weight=UNCHANGED)
    assert pickle.loads(pickle.dumps(pipeline)).score(images, targets, sample_weight=weights) == 1


def test_requests_survive_cloning(digits, metadata_routing):
    images, labels = digits
    model = flcnn.Classifier(**SMALL_PARAMETERS).set_score_request(sample_weight="weights")
    weights = labels != 9
    # Class 9 is split arbitrarily into two, so the weighted and unweighted accuracies differ.
    noisy_labels = np.where(weights, labels, np.arange(len(labels)) % 2 + 9)
    results = cross_validate(
        model,
        images,
        noisy_labels,
        cv=KFold(2),
        params={"weights": weights},
        return_estimator=True,
    )
    fold_model = results["estimator"][0]
    is_correct = fold_model.predict(images[:100]) == noisy_labels[:100]
    assert results["test_score"][0] == is_correct[weights[:100]].mean() != is_correct.mean()
    request = clone(model.set_partial_fit_request(classes=True)).get_metadata_routing()
    assert request.consumes("partial_fit", ["classes", "weights"]) == {"classes"}


def test_request_without_routing_enabled_is_an_error():
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        flcnn.Classifier().set_score_request(sample_weight=True)
