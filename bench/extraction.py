"""Times feature extraction with pretrained units against PyTorch, ONNX Runtime and OpenVINO.

flcnn's library goes from pixels to probabilities. The peers go from a normalised tensor to pooled
features, with batch norm folded. All alternate on batches in memory, and a rate is the median of
its rounds.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import flcnn_cli
import onnxruntime
import peers
import torch
from backbones import BACKBONES, BATCH_SIZE, PooledFeatures, create_extractor
from peers import TorchSetting, Workload

WINDOW_SECONDS = 2.0


def create_peer_workloads(
    name: str, directory: Path, thread_count: int, settings: list[TorchSetting]
) -> dict[str, Workload]:
    # OpenVINO sends no telemetry if it cannot import this module.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    side = BACKBONES[name].image_side
    images = peers.create_random_batch(BATCH_SIZE, (side, side, 3))
    workloads: dict[str, Workload] = {
        f"PyTorch {setting}": partial(create_extractor(name, setting), images)
        for setting in settings
    }
    onnx_path = directory / "peer.onnx"
    with warnings.catch_warnings(action="ignore"):
        network = PooledFeatures(name).eval()
        torch.onnx.export(network, (images,), onnx_path, input_names=["image"], dynamo=False)
    inputs = {"image": images.contiguous().numpy()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(onnx_path, options, providers=["CPUExecutionProvider"])
    workloads["ONNX Runtime"] = partial(session.run, None, inputs)
    config = {"INFERENCE_NUM_THREADS": thread_count}
    workloads["OpenVINO"] = partial(openvino.compile_model(onnx_path, "CPU", config), inputs)
    return workloads


def measure_peer_rate(workload: Workload) -> float:
    return BATCH_SIZE * peers.measure_call_rate(workload, WINDOW_SECONDS)


def compare_rates(name: str, directory: Path, options: argparse.Namespace) -> None:
    side = BACKBONES[name].image_side
    flcnn_cli.write_random_images(directory / "images", 8, (side, side, 3), 2)
    run = directory / "run"
    flcnn_cli.run_json("train", directory / "images", "--recipe", name, "-o", run)
    arguments = (options.threads, WINDOW_SECONDS, run / "model.safetensors", BATCH_SIZE)
    measurements: dict[str, Callable[[], float]] = {
        "flcnn": partial(flcnn_cli.run_probe, "predict", *arguments)
    }
    precisions = (False,) if options.f32 else (False, True)
    settings = [TorchSetting(bf16, compiled) for bf16 in precisions for compiled in (False, True)]
    for peer, workload in create_peer_workloads(name, directory, options.threads, settings).items():
        workload()
        measurements[peer] = partial(measure_peer_rate, workload)
    rounds = [[measure() for measure in measurements.values()] for _ in range(options.rounds)]
    rates = dict(zip(measurements, map(median, zip(*rounds, strict=True)), strict=True))
    print(f"{name} at {side} px, images/s:", *(f"{key} {rate:.1f};" for key, rate in rates.items()))
    print(f"{name}: flcnn is {rates.pop('flcnn') / max(rates.values()):.2f}x the fastest peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--f32", action="store_true", help="do not try PyTorch in bf16")
    options = parser.parse_args()
    peers.restart_with_environment({"ORT_DISABLE_TELEMETRY": "1"})
    flcnn_cli.build_binaries()
    peers.configure_torch(options.threads)
    torch.set_grad_enabled(False)
    for name in options.models:
        with tempfile.TemporaryDirectory() as directory:
            compare_rates(name, Path(directory), options)


if __name__ == "__main__":
    main()
