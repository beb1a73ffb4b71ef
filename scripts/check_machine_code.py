#!/usr/bin/env python3
"""Finds the faults in the kernels' machine code that the emulator cannot show.

Without arguments it checks every fatbin as build.rs builds it. It needs cuobjdump and nvdisasm.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A kernel's tensor-core instruction, by the first of these that its name starts with.
PRODUCTS = {"sm90_backward_roomy": "HMMA", "sm90_": "HGMMA", "sm80_": "HMMA"}
LOADS = ("LDSM", "LDS", "LDG")
SPILLS = ("LDL", "STL")
# Registers written, by an opcode's suffix.
WIDTHS = {"2": 2, "64": 2, "WIDE": 2, "4": 4, "128": 4}
# What gives each option away: its instruction, or a multiplier of the hash.
OPTION_MARKS = {"softcap": "MUFU.TANH", "dropout": "0x7feb352d"}

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")


@dataclass(frozen=True)
class Instruction:
    address: int
    predicated: bool
    opcode: str
    operands: list[str]

    @property
    def kind(self) -> str:
        return self.opcode.split(".")[0]

    @cached_property
    def written(self) -> range:
        """The numbers of the registers that it writes."""
        first = re.fullmatch(r"R(\d+)", self.operands[0])
        if not first:
            return range(0)
        suffixes = self.opcode.split(".")[1:]
        if self.kind == "HGMMA":
            width = int(suffixes[0].split("x")[1]) // 2
        elif self.opcode == "CS2R":
            width = 2
        else:
            width = max((WIDTHS.get(suffix, 1) for suffix in suffixes), default=1)
        return range(int(first[1]), int(first[1]) + width)


class Kernel:
    """A kernel's instructions, and the control flow between them by index."""

    def __init__(self, listing: str, attributes: str) -> None:
        self.name = listing.split()[0]
        self.product = next((PRODUCTS[key] for key in PRODUCTS if self.name.startswith(key)), None)
        self.listing = listing
        self.attributes = attributes
        self.code = [
            Instruction(int(address, 16), bool(predicate), opcode, operands.split(", "))
            for address, predicate, opcode, operands in INSTRUCTION.findall(listing)
        ]
        index_at = {instruction.address: i for i, instruction in enumerate(self.code)}
        self.successors: list[list[int]] = [[] for _ in self.code]
        self.predecessors: list[list[int]] = [[] for _ in self.code]
        for i, instruction in enumerate(self.code):
            targets = []
            # ptxas leaves some loops with a call that never returns.
            if instruction.kind == "BRA" or instruction.opcode.startswith("CALL.REL"):
                targets.append(index_at[int(instruction.operands[-1], 16)])
            conditional = instruction.predicated or len(instruction.operands) > 1
            if i + 1 < len(self.code) and (conditional or instruction.kind not in ("BRA", "EXIT")):
                targets.append(i + 1)
            for target in targets:
                self.successors[i].append(target)
                self.predecessors[target].append(i)

    def math_loops(self, product: str) -> list[set[int]]:
        """The innermost loops around tensor-core instructions."""
        products = {i for i, instruction in enumerate(self.code) if instruction.kind == product}

        def innermost(region: set[int]) -> Iterator[set[int]]:
            unseen = products & region
            while unseen:
                seed = unseen.pop()
                loop = reach(seed, self.successors, region) & reach(seed, self.predecessors, region)
                if loop:
                    unseen -= loop
                    heads = {i for i in loop if not loop.issuperset(self.predecessors[i])}
                    yield from list(innermost(loop - (heads or {min(loop)}))) or [loop]

        return list(innermost(set(range(len(self.code)))))

    def definitions(self, register: int, use: int) -> set[int]:
        """The instructions whose value of `register` may be the one that `use` reads."""
        found, seen, pending = set(), set(), list(self.predecessors[use])
        while pending:
            i = pending.pop()
            if i in seen:
                continue
            seen.add(i)
            if register in self.code[i].written:
                found.add(i)
            else:
                pending += self.predecessors[i]
        return found


def reach(start: int, edges: list[list[int]], region: set[int]) -> set[int]:
    """The instructions that control can reach after `start`, without leaving `region`."""
    seen, pending = set(), list(edges[start])
    while pending:
        i = pending.pop()
        if i in region and i not in seen:
            seen.add(i)
            pending += edges[i]
    return seen


def clobbered_operands(kernel: Kernel, loop: set[int]) -> Iterator[str]:
    """ptxas 12.9 and 13.0 can put other values over a wgmma operand that is loaded once, before
    its loop. The first pass then reads the load, and later ones something computed."""
    for use in sorted(loop):
        instruction = kernel.code[use]
        operand = instruction.kind == "HGMMA" and re.fullmatch(r"R(\d+)", instruction.operands[1])
        if not operand:
            continue
        for register in range(int(operand[1]), int(operand[1]) + 4):
            sources = kernel.definitions(register, use)
            loads = {i for i in sources if kernel.code[i].kind in LOADS}
            if loads - loop and (sources - loads) & loop:
                yield f"the loop overwrites R{register}, an operand at {instruction.address:#x}"
                break


def register_shortage(kernel: Kernel) -> Iterator[str]:
    """Some warpgroups give up registers and the others take them. If the block was launched with
    too few, they wait for ever."""
    changes = [each for each in kernel.code if each.kind == "USETMAXREG"]
    requests = [int(each.operands[-1], 16) for each in changes]
    grown = [int(each.operands[-1], 16) for each in changes if "TRY_ALLOC" in each.opcode]
    registers = re.search(rf"{kernel.name}\(\w+\)\s+register count: (\d+)", kernel.attributes)
    threads = re.search(
        rf"^\.nv\.info\.{kernel.name}$.*?EIATTR_MAX_THREADS.*?Value:\s+(\w+)",
        kernel.attributes,
        re.MULTILINE | re.DOTALL,
    )
    if not (grown and registers and threads):
        yield "it does not redistribute a known number of registers"
        return
    warpgroups, at_launch = int(threads[1], 16) // 128, int(registers[1])
    # One warpgroup makes each request. Any other asks for at least the smallest of the increases.
    wanted = sum(requests) + (warpgroups - len(requests)) * min(grown)
    if wanted > warpgroups * at_launch:
        yield f"{warpgroups} warpgroups want {wanted} registers, but start with {at_launch} each"


def faults(kernel: Kernel) -> Iterator[str]:
    product = kernel.product
    if product is None:
        return
    loops = kernel.math_loops(product)
    if not loops:
        yield f"no loop holds {product}"
    # gsb0 marks the last product of a group.
    wgmmas = [instruction for instruction in kernel.code if instruction.kind == "HGMMA"]
    if wgmmas and all("gsb0" in instruction.operands for instruction in wgmmas):
        yield "its wgmma are serialised"
    if product == "HGMMA":
        yield from register_shortage(kernel)
    for loop in loops:
        if spills := sum(kernel.code[i].kind in SPILLS for i in loop):
            yield f"{spills} spills in the math loop at {kernel.code[min(loop)].address:#x}"
        yield from clobbered_operands(kernel, loop)
    # The general kernels prove that the marks are still the right ones to look for.
    general = kernel.name.endswith("_general")
    for option, mark in OPTION_MARKS.items():
        if (mark in kernel.listing) != general:
            yield f"{option} is {'missing' if general else 'in a plain kernel'}"


def kernels_in(listing: str) -> list[Kernel]:
    attributes, *functions = listing.split("Function : ")
    return [Kernel(function, attributes) for function in functions]


def disassemble(fatbin: Path) -> str:
    path = os.pathsep.join([str(ROOT / ".tools/cuda/nvidia/cu13/bin"), os.environ["PATH"]])
    env = os.environ | {"PATH": path}
    return "".join(
        subprocess.check_output(["cuobjdump", part, fatbin], env=env, text=True)
        for part in ("-elf", "-sass")
    )


def build_fatbins(cargo_arguments: str) -> list[Path]:
    command = ["cargo", *cargo_arguments.split(), "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    scripts = (message for message in messages if message["reason"] == "build-script-executed")
    return sorted(path for each in scripts for path in Path(each["out_dir"]).glob("fatbins/*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fatbins", nargs="*", type=Path, help="fatbins or cubins to check instead")
    parser.add_argument("--cargo", default="check --lib", help="the command that builds them")
    options = parser.parse_args()
    fatbins = options.fatbins or build_fatbins(options.cargo)
    checked, found = 0, 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for listing in pool.map(disassemble, fatbins):
            for kernel in kernels_in(listing):
                checked += kernel.product is not None
                for fault in faults(kernel):
                    print(f"{kernel.name}: {fault}")
                    found += 1
    print(f"{checked} attention kernels checked, {found} faults")
    return int(found > 0 or checked == 0)


if __name__ == "__main__":
    sys.exit(main())
