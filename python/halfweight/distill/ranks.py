"""The processes that share a run under torchrun, each with one device. A plain run has one."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from halfweight.errors import InvalidArgument

# The other processes wait this long for the first to write a checkpoint or to read a large calibration file.
_PATIENCE = datetime.timedelta(hours=1)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    on_this_machine: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def dtype(self) -> torch.dtype:
        """The type that the models compute in. Most CPUs, and GPUs before Ampere, are slow in bfloat16."""
        is_fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_fast else torch.float32

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every process's values, stacked."""
        if self.count == 1:
            return values[None]
        parts = [torch.empty_like(values) for _ in range(self.count)]
        dist.all_gather(parts, values.contiguous())
        return torch.stack(parts)

    def mean(self, values: Sequence[float]) -> list[float]:
        """Averages each value over the processes, so that all see the same figures and take the same decisions."""
        if self.count == 1:
            return list(values)
        return self.gather(torch.tensor(values, dtype=torch.float64, device=self.device)).mean(0).tolist()

    def wait_for_all(self) -> None:
        self.mean([0.0])


@contextlib.contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Joins torchrun's process group, if any, on `device` (auto, cpu or cuda). Call it before anything uses CUDA."""
    count, local_rank = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("LOCAL_RANK", "0"))
    on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = 0 if device == "cpu" else torch.cuda.device_count()  # This asks the driver without starting CUDA.
    if device == "cuda" and gpus == 0:
        raise InvalidArgument("--device is cuda, but PyTorch finds no GPU: check its build and the driver, or use cpu")
    if 0 < gpus < on_this_machine:
        raise InvalidArgument(f"there are {on_this_machine} processes for {gpus} GPUs: lower --nproc-per-node")
    if gpus and on_this_machine > 1:
        # The engine, which writes the text, runs on the first GPU that it sees. So each process sees only its own.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank] if visible else str(local_rank)
    chosen = torch.device("cuda:0" if gpus else "cpu")
    if count == 1:
        yield Ranks(chosen)
        return
    dist.init_process_group("nccl" if gpus else "gloo", timeout=_PATIENCE, device_id=chosen if gpus else None)
    yield Ranks(chosen, dist.get_rank(), count, on_this_machine)
    dist.destroy_process_group()  # Not after an error: that would wait for the others, which torchrun is ending.
