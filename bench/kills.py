"""Kills runs at random times, resumes them, and compares their models with an uninterrupted run."""

import argparse
import collections
import json
import random
import tempfile
import time
from pathlib import Path

import flcnn_cli


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", default=flcnn_cli.FIXTURES / "mixed.toml")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--checkpoint-every", default="50ms")
    arguments = parser.parse_args()
    flcnn_cli.build_binaries()
    train_arguments = ["train", arguments.data, "--recipe", arguments.recipe]
    train_arguments += ["--checkpoint-every", arguments.checkpoint_every, "-o"]
    kill_counts: collections.Counter[str] = collections.Counter()
    mismatch_count = 0
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch_directory:
        start_time = time.perf_counter()
        expected_model = Path(
            flcnn_cli.run_json(*train_arguments, Path(scratch_directory) / "whole")["model"]
        ).read_bytes()
        seconds = time.perf_counter() - start_time
        while kill_counts.total() < arguments.kills:
            run = Path(tempfile.mkdtemp(dir=scratch_directory))
            process = flcnn_cli.start_binary("flcnn", *train_arguments, run)
            time.sleep(rng.uniform(0, seconds))
            process.kill()
            process.communicate()
            if process.returncode == 0:
                continue
            if process.returncode > 0:
                raise RuntimeError(f"{process.args!r} failed")
            run_json_path = run / "state" / "run.json"
            if run_json_path.exists():
                stage = len(json.loads(run_json_path.read_text())["stages"]) + 1
                has_checkpoint = any((run / "state" / f"stage-{stage}").glob("[!.]*"))
                kill_counts[
                    f"stage {stage}, {'with' if has_checkpoint else 'before'} a checkpoint"
                ] += 1
                flcnn_cli.run_json("train", "--resume", run)
            else:
                kill_counts["before the run began"] += 1
                flcnn_cli.run_json(*train_arguments, run)
            mismatch_count += (run / "model.safetensors").read_bytes() != expected_model
    for phase, count in sorted(kill_counts.items()):
        print(f"{phase}: {count}")
    print(
        f"{mismatch_count} of {kill_counts.total()} resumed runs differ from the uninterrupted run"
    )
    raise SystemExit(mismatch_count > 0)


if __name__ == "__main__":
    main()
