from collections.abc import Callable
from os import PathLike
from typing import Any, TypeAlias, final

from numpy.typing import NDArray

_Path: TypeAlias = str | PathLike[str]
_ImageInput: TypeAlias = NDArray[Any] | tuple[NDArray[Any], bool | float | None] | _Path
_Data: TypeAlias = _Path | tuple[list[_ImageInput], list[int], list[str]]
_Listener: TypeAlias = Callable[[str], None]

VERSION: str

@final
class Model:
    def __new__(cls, bytes: bytes) -> Model: ...
    @staticmethod
    def load(path: _Path) -> Model: ...
    def save(self, path: _Path) -> None: ...
    def export(self, path: _Path, with_novelty: bool) -> None: ...
    @property
    def classes(self) -> list[str]: ...
    @property
    def is_colour(self) -> bool: ...
    @property
    def scales_bands(self) -> bool: ...
    @property
    def feature_count(self) -> int: ...
    @property
    def input_size(self) -> tuple[int, int]: ...
    @property
    def has_novelty_detector(self) -> bool: ...
    @property
    def value_range(self) -> tuple[float, float] | None: ...
    @property
    def label_type(self) -> str | None: ...
    def predict(
        self,
        inputs: list[_ImageInput],
        total_image_count: int,
        output: str,
        parameters: dict[str, Any],
    ) -> bytearray: ...
    def update(
        self,
        data: _Data,
        confirmed_classes: list[str],
        parameters: dict[str, Any],
        listener: _Listener,
    ) -> Model: ...

def train(
    data: _Data,
    parameters: dict[str, Any],
    label_type: str | None,
    listener: _Listener,
) -> Model: ...
def escape_controls(text: str) -> str: ...
def run_command(arguments: list[str]) -> int: ...
