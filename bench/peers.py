"""PyTorch and ONNX Runtime workloads: training steps and predictions on an in-memory batch."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import torch_reference
from torch import Tensor, nn

# Keeps freed memory, on huge pages. With glibc's defaults the peers pay page faults in every step.
ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x400000000"

Workload = Callable[[], object]


@dataclass(frozen=True)
class TorchSetting:
    bf16: bool
    compiled: bool

    def __str__(self) -> str:
        return f"{'bf16' if self.bf16 else 'f32'} {'compiled' if self.compiled else 'eager'}"

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bf16)

    def prepare(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        module = torch_reference.convert_to_channels_last(module)
        if self.bf16 and not module.training:
            # Otherwise autocast would convert the constant weights in every call.
            module = module.bfloat16()
        # Freezing lets the compiler prepack constant weights where no gradient is needed.
        options: dict[str, str | int | bool] = {"freezing": not module.training}
        return torch.compile(module, dynamic=False, options=options) if self.compiled else module


def restart_with_environment(variables: dict[str, str]) -> None:
    """Restarts this script with `variables` and the allocator settings in its environment."""
    env = os.environ | {"GLIBC_TUNABLES": ALLOCATOR} | variables
    if env != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.argv], env)


def configure_torch(thread_count: int) -> None:
    # Past this limit, a compiled module would silently run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)


def reset_compiler() -> None:
    torch.compiler.reset()


def measure_call_rate(workload: Workload, seconds: float) -> float:
    """Returns the calls of `workload` per second, measured for at least one call and `seconds`."""
    start_time, call_count = time.perf_counter(), 0
    while call_count == 0 or time.perf_counter() - start_time < seconds:
        workload()
        call_count += 1
    return call_count / (time.perf_counter() - start_time)


def create_random_batch(batch_size: int, shape: tuple[int, int, int]) -> Tensor:
    height, width, channels = shape
    return torch.randn(batch_size, channels, height, width).to(memory_format=torch.channels_last)


def load_modules(model: Path) -> list[nn.Sequential]:
    """Returns the modules of `model` without input normalisation, which a data loader could do."""
    first, *rest = torch_reference.load_modules(model)
    return [
        nn.Sequential(*(m for m in first if not isinstance(m, torch_reference.Normalize))),
        *rest,
    ]


def create_training_step(
    model: Path,
    frozen_unit_count: int,
    batch_size: int,
    shape: tuple[int, int, int],
    setting: TorchSetting,
) -> Workload:
    """Returns a warmed-up fused Adam step with the first `frozen_unit_count` units frozen."""
    modules = load_modules(model)
    trainable = nn.Sequential(*modules[frozen_unit_count:])
    run_trainable = setting.prepare(trainable)
    run_frozen = (
        setting.prepare(torch_reference.freeze_modules(modules[:frozen_unit_count]))
        if frozen_unit_count
        else nn.Identity()
    )
    optimizer = torch.optim.Adam(trainable.parameters(), fused=True)
    images, labels = create_random_batch(batch_size, shape), torch.arange(batch_size) % 10

    def step() -> None:
        optimizer.zero_grad()
        with setting.autocast():
            with torch.no_grad():
                features = run_frozen(images)
            loss = nn.functional.cross_entropy(run_trainable(features), labels)
        torch.autograd.backward(loss)
        optimizer.step()

    step()
    return step


def measure_peak_bytes(
    model: Path,
    batch_size: int,
    shape: tuple[int, int, int],
    thread_count: int,
    setting: TorchSetting,
) -> int:
    """Returns the peak resident memory of this Linux process after two end-to-end steps."""
    configure_torch(thread_count)
    create_training_step(model, 0, batch_size, shape, setting)()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def create_torch_prediction(
    model: Path, batch_size: int, shape: tuple[int, int, int], setting: TorchSetting
) -> Workload:
    network, images = (
        setting.prepare(torch_reference.freeze_modules(load_modules(model))),
        create_random_batch(batch_size, shape),
    )

    def predict() -> Tensor:
        with torch.no_grad(), setting.autocast():
            return network(images)

    predict()
    return predict


def create_onnx_prediction(
    model: Path, batch_size: int, shape: tuple[int, int, int], thread_count: int
) -> Workload:
    file, images = model.with_suffix(".onnx"), create_random_batch(batch_size, shape).contiguous()
    with warnings.catch_warnings(action="ignore"):
        network = torch_reference.freeze_modules(load_modules(model))
        torch.onnx.export(network, (images,), file, input_names=["image"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    predict = partial(session.run, None, {"image": images.numpy()})
    predict()
    return predict
