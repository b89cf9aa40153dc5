"""Receives the events of the native module, and shows progress in a terminal or a notebook."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, Self

from flcnn._native import escape_controls

StageReport = dict[str, Any]
REDRAW_INTERVAL_SECONDS = 0.2
BAR_WIDTH = 20


class ProgressListener:
    """Collects the stage reports, the notes and the recipe from JSON events."""

    def __init__(
        self, verbose: bool | None, callback: Callable[[StageReport], object] | None
    ) -> None:
        self.stages: list[StageReport] = []
        self.notes: list[str] = []
        self.label_issues: list[dict[str, Any]] = []
        self.recipe: str | None = None
        self._callback = callback
        self._status_line = ""
        self._last_draw_time = 0.0
        self._is_interactive = "ipykernel" in sys.modules or bool(
            sys.stderr and sys.stderr.isatty()
        )
        self._verbose = self._is_interactive if verbose is None else verbose

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw_status_line("")

    def __call__(self, event_json: str) -> None:
        match event := json.loads(event_json):
            case {"download": description}:
                self._print_message(f"downloading {description}", force=True)
            case {"notes": notes, "skipped": skipped}:
                self.notes = notes
                self.recipe = event.get("recipe")
                for note in notes:
                    self._print_message(f"note: {note}")
                if skipped:
                    example = escape_controls("{path}: {reason}".format(**skipped[0]))
                    warnings.warn(
                        f"{len(skipped)} files were skipped, such as {example}", stacklevel=3
                    )
            case {"warning": note}:
                self.notes.append(note)
                warnings.warn(note, stacklevel=3)
            case {"note": note}:
                self.notes.append(note)
                self._print_message(f"note: {note}")
            case {"task": task, "stage": stage}:
                self.stages.append(stage)
                accuracies = "".join(
                    f", {split} {accuracy:.2%}"
                    for split in ("val", "test")
                    if (accuracy := stage[f"{split}_accuracy"]) is not None
                )
                self._print_message(f"{task} done in {stage['seconds']:.1f} s{accuracies}")
                if self._callback:
                    self._callback(stage)
            case {"label_issues": issues}:
                self.label_issues = issues
            case {"cross_validated_stage": stage}:
                self.stages[-1].update(stage)
                self._print_message(f"cross-validation done, val {stage['val_accuracy']:.2%}")
            case {"task": task, "fraction": fraction} if self._verbose and self._is_interactive:
                if time.monotonic() > self._last_draw_time + REDRAW_INTERVAL_SECONDS:
                    bar = "#" * int(BAR_WIDTH * fraction)
                    self._draw_status_line(f"{task} [{bar:{BAR_WIDTH}}] {fraction:.0%}")
                    self._last_draw_time = time.monotonic()

    def _print_message(self, text: str, force: bool = False) -> None:
        if self._verbose or force:
            self._draw_status_line("")
            print(escape_controls(text), file=sys.stderr)

    def _draw_status_line(self, line: str) -> None:
        if line or self._status_line:
            print(f"\r{'':{len(self._status_line)}}\r{line}", end="", file=sys.stderr, flush=True)
        self._status_line = line
