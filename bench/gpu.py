"""Times training steps on an NVIDIA GPU, against PyTorch. It needs no network, and with
FLCNN_BINARIES no Rust."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import flcnn_cli
import peers
import torch
import torch_reference
from cases import BLOCKS, CASES, Case
from torch import nn

STEP_COUNT = 200
ROUND_COUNT = 5
GPU_CASES = [
    CASES[0],
    replace(CASES[0], shape=(28, 28, 1), batch_size=32),
    CASES[1],
    CASES[4],
    BLOCKS[0],
]
# The `torch.compile` mode of each peer, if any, and whether a whole step is one CUDA graph.
PEERS: dict[str, tuple[str | None, bool]] = {
    "eager": (None, False),
    "compiled with CUDA graphs": ("reduce-overhead", False),
    "compiled, whole step as one graph": ("default", True),
}


def create_peer_step(
    model: Path, case: Case, mode: str | None, is_captured: bool
) -> Callable[[], None]:
    """Returns a fused Adam step in bf16 and channels-last layout, on a batch on the GPU."""
    network = torch_reference.convert_to_channels_last(
        nn.Sequential(*peers.load_modules(model)).cuda()
    )
    optimizer = torch.optim.Adam(network.parameters(), fused=True, capturable=is_captured)
    images = peers.create_random_batch(case.batch_size, case.shape).cuda()
    labels = torch.arange(case.batch_size).cuda() % case.class_count

    def compute_loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=not is_captured):
            return nn.functional.cross_entropy(network(images), labels)

    forward = torch.compile(compute_loss, mode=mode, dynamic=False) if mode else compute_loss

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(forward())
        optimizer.step()

    if not is_captured:
        return step
    # PyTorch requires a warmup on another stream before graph capture.
    with torch.cuda.stream(torch.cuda.Stream()):
        measure_step_seconds(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_owner: object = step) -> None:
        """Keeps a reference to `step`, since a graph does not keep its tensors alive."""
        graph.replay()

    return replay


def measure_step_seconds(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(STEP_COUNT):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / STEP_COUNT


def measure_row(case: Case, directory: Path) -> str:
    case.write_data(directory)
    run = case.train(directory, "run", 1 + ROUND_COUNT, "--end-to-end", "--device", "cuda")
    flcnn_ms = (
        statistics.median(e["seconds"] for e in run["units"][0]["epochs"][1:]) / STEP_COUNT * 1e3
    )
    cells = [str(case), str(case.batch_size), f"{flcnn_ms:.3f}"]
    for mode, is_captured in PEERS.values():
        peers.reset_compiler()
        step = create_peer_step(directory / "run" / "model.safetensors", case, mode, is_captured)
        peer_ms = (
            statistics.median([measure_step_seconds(step) for _ in range(1 + ROUND_COUNT)][1:])
            * 1e3
        )
        cells.append(f"{peer_ms:.3f} ({peer_ms / flcnn_ms:.2f}×)")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, help="the number of networks to time")
    options = parser.parse_args()
    flcnn_cli.build_binaries()
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds per step\n")
    print(f"| Network | Batch | flcnn | {' | '.join(PEERS)} |\n{'|---' * (3 + len(PEERS))}|")
    for case in GPU_CASES[: options.cases]:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_row(replace(case, step_count=STEP_COUNT), Path(directory)), flush=True)


if __name__ == "__main__":
    main()
