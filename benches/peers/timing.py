"""Workloads, their tensors, and the method of timing, for the scripts that run other libraries.

Inputs are N(0, 1). GPU time lies between two events around every kernel of a call. The L2 cache is
flushed first, and the call is queued behind a spin so that the host's overhead is left out.
"""

import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

WARM_UP_RUNS = 3
TIMED_RUNS = 15

# The forward pass returns out, and the backward pass dQ, dK and dV.
Passes = tuple[Callable[[], torch.Tensor], Callable[[], Sequence[torch.Tensor]]]


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    causal: bool
    seqlens: list[int]
    window_left: int | None = None
    softcap: float = 0.0
    sinks: bool = False
    prefix: int = 0
    ranks: int = 1


def read_workloads(path: Path, section: str) -> list[Workload]:
    return [Workload(**fields) for fields in json.loads(path.read_text())[section]]


def offsets(lengths: Sequence[int], device: str = "cuda") -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


class Problem:
    """A workload's tensors. A shared prompt is repeated in each document, as trainers do."""

    def __init__(
        self, workload: Workload, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self.workload = workload
        self.lengths = [workload.prefix + length for length in workload.seqlens]
        self.longest = max(self.lengths)
        self.is_dense = min(self.lengths) == self.longest
        self.cu_seqlens = offsets(self.lengths, device)

        def draw(heads: int, dim: int) -> torch.Tensor:
            return torch.randn(sum(self.lengths), heads, dim, device=device, dtype=dtype)

        torch.manual_seed(0)
        self.q = draw(workload.heads, workload.head_dim)
        self.k = draw(workload.kv_heads, workload.head_dim)
        self.v = draw(workload.kv_heads, workload.head_dim_v)
        self.d_out = draw(workload.heads, workload.head_dim_v)
        self.tensors = (self.q, self.k, self.v, self.d_out)


def through_autograd(
    attend: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]
) -> Passes:
    """`tensors` are q, k, v and the gradient of out."""
    *inputs, d_out = tensors
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = attend(*leaves)
    return (
        lambda: attend(*leaves),
        lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True),
    )


def gpu_ms(call: Callable[[], object]) -> float:
    flush = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    spans = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        torch.cuda._sleep(2_000_000)
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in spans[WARM_UP_RUNS:]))
