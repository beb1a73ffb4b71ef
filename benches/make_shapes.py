"""Writes workloads of shapes that the kernels were not tuned to: `make_shapes.py > shapes.json`."""

import json
import random

from make_workloads import Workload, pack, workload

TOKENS = 8192


def shapes(generator: random.Random) -> list[Workload]:
    mixed, dozens = pack(generator, TOKENS, 700, 0.8), pack(generator, TOKENS, 10, 0.8)
    usual = (24, 6, 128)
    return [
        workload("group-4", usual, mixed),
        *(workload(f"group-{group}", (24, 24 // group, 128), mixed) for group in (1, 3, 6, 8)),
        *(workload(f"dim-{dim}", (24, 6, dim), mixed) for dim in (64, 80, 96, 256, 512)),
        workload("f16", usual, mixed, f16=True),
        workload("softcap", usual, mixed, softcap=50.0),
        workload("dropout", usual, mixed, dropout=0.1),
        workload("window-512", usual, [TOKENS], window_left=511),
        workload("dozens", usual, dozens),
        workload("dozens-group-1", (24, 24, 128), dozens),
    ]


if __name__ == "__main__":
    print(json.dumps({"kernel": shapes(random.Random(1))}))
