"""Trains convolutional image classifiers unit by unit.

model = flcnn.Classifier().fit("photos/")
model.predict(["new.jpg"])
"""

from flcnn._native import VERSION as __version__

__all__ = ["Classifier", "__version__", "load"]

# The command needs neither NumPy nor `typing`, and importing them takes longer than a prediction.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from flcnn._classifier import Classifier, load
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'flcnn' has no attribute {name!r}")
        from flcnn import _classifier

        return getattr(_classifier, name)

    def __dir__() -> list[str]:
        return __all__
