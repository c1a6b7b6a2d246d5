"""Reading a kernel's machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

MMA = r"[HQIBD]GMMA|[HQIBDO]MMA|UTC\w*MMA"
TMA = r"UTMA(LDG|STG|REDG|PF)|UBLK"
OTHER_KEY = r"USETMAXREG|[LS][DT]TM|UTCCP"

_ACCESSES = {
    **{"LDG": "global load", "STG": "global store"},
    **{"LDS": "shared load", "STS": "shared store"},
    **{"LDL": "local load", "STL": "local store"},
    **{"LD": "generic load", "ST": "generic store"},
    **{"LDSM": "shared ldmatrix", "STSM": "shared stmatrix"},
    **dict.fromkeys(("ATOMG", "RED", "REDG"), "global atomic"),
    **{"ATOMS": "shared atomic", "ATOM": "generic atomic"},
    "LDGSTS": "global to shared",
}


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        nvdisasm = find_nvidia_binary_utility("nvdisasm") or "nvdisasm"
        return subprocess.check_output([nvdisasm, "-c", path], text=True)


def opcodes(sass: str) -> Counter[str]:
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", sass)
    return Counter(opcode for opcode in found if opcode != "NOP")


def matching(counts: Counter[str], pattern: str) -> dict[str, int]:
    return {opcode: n for opcode, n in sorted(counts.items()) if re.match(pattern, opcode)}


def accesses(sass: str) -> dict[str, dict[int, int]]:
    """How many instructions there are of each kind of access, by the bits that a thread moves."""
    result: dict[str, dict[int, int]] = {}
    running = re.sub(r".*@!PT .*", "", sass)  # ptxas pads cp.async with loads that never run.
    for opcode, count in sorted(opcodes(running).items()):
        if kind := _ACCESSES.get(opcode.partition(".")[0]):
            widths, bits = result.setdefault(kind, {}), _bits(opcode)
            widths[bits] = widths.get(bits, 0) + count
    return result


def _bits(opcode: str) -> int:
    if opcode.startswith(("LDSM", "STSM")):
        return 32 * {".2": 2, ".4": 4}.get(opcode[-2:], 1)
    width = re.search(r"\.(?:[USF]|BF)?(8|16|32|64|128|256)(?:x(\d))?\b", opcode)
    return int(width[1]) * int(width[2] or 1) if width else 32
