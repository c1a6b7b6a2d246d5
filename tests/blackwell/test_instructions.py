"""Blackwell's instructions are in the PTX and the SASS, and are refused on other targets."""

import pytest
import torch
from cutlass import Float16, Float32, Uint8, cute

import tilekit as tk
from tests.blackwell.folding import named, walk
from tests.blackwell.support import ARCH, example_gemm, launch, paired_gemm, ptx_of
from tests.support import Program, matching, opcodes, refused, zeros
from tilekit import mma, tma
from tilekit.mma import tmem, umma

OTHERS = ("sm_90a", "sm_120")


def needs_blackwell(arch):
    return refused(f"needs sm_100a, or another .* but the target is {arch}")


@pytest.mark.parametrize(
    ("kernel", "product", "load"),
    [
        (paired_gemm, "UTCHMMA.2CTA", "UTMALDG.2D.2CTA"),
        (example_gemm, "UTCHMMA", "UTMALDG.2D.MULTICAST"),
    ],
)
def test_sass(kernel, product, load):
    report = kernel().report
    assert {product, load, "LDTM.16dp256bit.x32", "UTMASTG.2D"} <= report.instructions.keys()
    assert matching(report.instructions, "USETMAXREG")
    assert (report.spill_bytes, report.stack_bytes, report.notices) == (0, 0, ())


def operations(pair):
    """Each instruction, and a call that emits it. None relies on another's check of the target."""
    group, memory = f"cta_group::{1 + pair}", lambda: mma.Tmem(tk.warp.index(), 32, pair=pair)

    def tile():
        return tk.Tile(Float16, (128, 64)).allocate()

    def issue():
        operand = umma.Descriptor(tile())
        umma.issue(
            umma.Instruction(128, 32, Float16, Float16, pair=pair), memory(), operand, operand
        )

    def commit(**options):
        umma.commit(tk.Mbarrier.allocate(1), pair=pair, **options)

    return {
        f"alloc.{group}": lambda: tmem.allocate(32, pair=pair),
        "fence::before_thread_sync": tmem.fence_before_sync,
        "fence::after_thread_sync": tmem.fence_after_sync,
        "ld.sync.aligned.32x32b.x32": lambda: memory().load(),
        "st.sync.aligned.32x32b.x1": lambda: memory()[:1].store(Float32(1)),
        f"mma.{group}.kind::f16": issue,
        f"commit.{group}.mbarrier::arrive::one.shared::cluster.b64": commit,
        f"commit.{group}.*multicast::cluster": lambda: commit(multicast=True),
        f"cp.{group}.128x256b": lambda: umma.copy(tile(), memory()),
        f"cp.{group}.32x128b.warpx4": lambda: umma.copy_scales(
            tk.Tile(Uint8, (512,)).allocate(), 0, memory()
        ),
    }


@pytest.mark.parametrize("pair", [False, True])
def test_each_operation_emits_its_instruction(pair):
    ptx = ptx_of(lambda: [use() for use in operations(pair).values()], pair=pair)
    names = opcodes(ptx)
    assert all(matching(names, f"tcgen05.{pattern}") for pattern in operations(pair))
    assert not matching(names, f"tcgen05.*cta_group::{2 - pair}")
    elected, other = (
        {s.opcode.split(".")[1] for s in named(walk(ptx, t), "tcgen05")} for t in (0, 31)
    )
    assert elected - other == {"mma", "cp", "commit"}


@pytest.mark.parametrize("arch", OTHERS)
@pytest.mark.parametrize("name", operations(pair=True))
def test_other_targets_refuse_it(name, arch):
    with needs_blackwell(arch):
        ptx_of(operations(pair=True)[name], pair=True, arch=arch)


@pytest.mark.parametrize("halved", [False, True], ids=["own tile", "half a tile"])
def test_the_load_of_a_pair(halved):
    @cute.kernel
    def kernel(mapped):
        tma.load(mapped[0, 0], mapped.tile.allocate(), tk.Mbarrier.allocate(1).of_pair())

    def host(x):
        return (tma.Map(x, (64, 64), multicast=1 + halved, pair=halved),)

    program, x = Program(kernel, host=host, **launch(pair=True)), zeros(64, 64, dtype=torch.float16)
    assert matching(program.opcodes(x, arch=ARCH), "cp.async.bulk.tensor.2d.*cta_group::2")
    for arch in OTHERS:
        with needs_blackwell(arch):
            program.report(x, arch=arch)
