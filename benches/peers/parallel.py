"""Times each rank's kernels under the usual contiguous all-gather split, on FlashAttention-4.

Each share runs alone on one GPU, all heads in one call and with transfers free, which flatters it.
A step takes as long as its slowest rank.
"""

import argparse
import itertools
import json
from pathlib import Path

from flash_attn.cute import flash_attn_varlen_func
from timing import Problem, gpu_ms, offsets, read_workloads, through_autograd
from torch import Tensor


def share_ms(problem: Problem, start: int, end: int) -> float:
    documents = itertools.pairwise(problem.cu_seqlens.tolist())
    touched = [(first, min(last, end)) for first, last in documents if first < end and last > start]
    queries = [last - max(first, start) for first, last in touched]
    keys = [last - first for first, last in touched]
    shape = {
        "cu_seqlens_q": offsets(queries),
        "cu_seqlens_k": offsets(keys),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
    }

    def attend(*inputs: Tensor) -> Tensor:
        return flash_attn_varlen_func(*inputs, causal=True, **shape)[0]

    own, seen = slice(start, end), slice(touched[0][0], end)
    tensors = (problem.q[own], problem.k[seen], problem.v[seen], problem.d_out[own])
    return sum(gpu_ms(call) for call in through_autograd(attend, tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    for workload in read_workloads(parser.parse_args().workloads, "parallel"):
        problem, tokens, ranks = Problem(workload), sum(workload.seqlens), workload.ranks
        cuts = [rank * tokens // ranks for rank in range(ranks + 1)]
        times = [share_ms(problem, start, end) for start, end in itertools.pairwise(cuts)]
        row_bytes = 2 * workload.kv_heads * (workload.head_dim + workload.head_dim_v)
        # A gather in each pass, and a reduce-scatter.
        received = 3 * row_bytes * tokens * (ranks - 1) // ranks
        report = {
            "name": workload.name,
            "slowest_ms": round(max(times), 2),
            "mean_ms": round(sum(times) / ranks, 2),
            "received_mb_per_rank": round(received / 1e6),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
