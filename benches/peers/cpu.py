"""Times PyTorch's CPU attention in f32, document by document, as `cargo bench -- ^cpu/` does ours.

Each workload is cut to its first 8,192 tokens. The time is the median of five runs, after one more.
"""

import argparse
import dataclasses
import itertools
import statistics
import timeit
from functools import partial
from pathlib import Path

import torch
from timing import Problem, Workload, read_workloads, through_autograd

TOKENS = 8192
NAMES = ("llama-micro", "llama-sft", "llama-4k")


def milliseconds(workload: Workload) -> list[float]:
    ends = [min(end, TOKENS) for end in itertools.accumulate(workload.seqlens, initial=0)]
    lengths = [end - start for start, end in itertools.pairwise(ends) if end > start]
    problem = Problem(dataclasses.replace(workload, seqlens=lengths), "cpu", torch.float32)
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=workload.causal, enable_gqa=True
    )
    # Each document has leaves of its own, so that no time goes to slicing or joining gradients.
    documents = zip(*(tensor.split(lengths) for tensor in problem.tensors), strict=True)
    passes = [
        through_autograd(attend, [tensor.transpose(0, 1)[None] for tensor in document])
        for document in documents
    ]

    def run(index: int) -> None:
        for document in passes:
            document[index]()

    times = (timeit.repeat(partial(run, index), number=1, repeat=6) for index in range(2))
    return [1e3 * statistics.median(runs[1:]) for runs in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    workloads = read_workloads(parser.parse_args().workloads, "kernel")
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for workload in workloads:
        if workload.name in NAMES:
            forward, backward = milliseconds(workload)
            print(f"{workload.name:<12} forward {forward:8.1f} ms   backward {backward:8.1f} ms")


if __name__ == "__main__":
    main()
