import pytest
import torch
from cutlass import cute

from tests.support import in_order, program, zeros
from tilekit import tma


def numbering(per_warp, stages):
    """Each block sends 12 tiles through its outbox. Every element is its position plus `salt`."""
    threads = 32 if per_warp else 128

    @program(host=lambda y, salt: (tma.Map(y, (32, 32)), salt), grid=8, block=128)
    @cute.kernel
    def kernel(y, salt):
        outbox = tma.Outbox(y, stages=stages, per_warp=per_warp)
        thread = cute.arch.thread_idx()[0]
        for column in range(thread // threads, 12, 128 // threads):
            row = cute.arch.block_idx()[0]
            with outbox.staging(y[row, column]) as tile:
                for i in range(thread & (threads - 1), 32 * 32, threads):
                    tile[i >> 5, i & 31] = (
                        (32 * row + (i >> 5)) * 384 + 32 * column + (i & 31) + salt
                    )

    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("per_warp", [False, True])
def test_tiles_written_by_threads_arrive_exactly_in_a_thousand_launches(per_warp, stages):
    y = zeros(1000, 256, 384)
    run = numbering(per_warp, stages).compile(y[0], 0)
    for launch in range(1000):
        run(y[launch], launch)
    positions = torch.arange(256 * 384, device=y.device).view(256, 384)
    assert (y == positions + torch.arange(1000, device=y.device)[:, None, None]).all()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_buffer_is_free_then_written_then_fenced_then_sent(arch):
    names = numbering(per_warp=False, stages=2).opcodes(zeros(256, 384), 0, arch=arch)
    wait, send = "cp.async.bulk.wait_group.read", "cp.async.bulk.tensor"
    assert in_order(
        names, wait, "bar.sync", "st.shared", "fence.proxy.async", "bar.sync", send, wait
    )
