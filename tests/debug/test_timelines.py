import json

import numpy as np
import pytest
import torch
from cutlass import cute

import tilekit as tk
from tests.support import assert_equal, integers, program, refused, require_gpu, zeros
from tilekit import ops, profiling, sites
from tilekit.debug.timelines import Timeline, decode, timeline

TEAM = tk.Team(slow=tk.Role(1), idle=tk.Role(2))


@program(team=TEAM, grid=20)
@cute.kernel
def napping(x, steps):
    pipe = tk.Pipeline(
        tk.Tile(x.element_type, (32,)), stages=2, producer=TEAM.slow, consumer=TEAM.idle
    )

    def slow():
        for _ in range(steps):
            stage = pipe.acquire()
            with tk.region("nap"):
                until = tk.clock.cycles() + 20_000
                while tk.clock.cycles() < until:
                    pass
            stage.commit()

    def idle():
        for _ in range(steps):
            pipe.wait().release()

    TEAM.run(slow=slow, idle=idle)


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "complete"), [(10, True), (3000, False)])
def test_the_role_that_waits_is_told_from_the_one_that_works(steps, complete):
    napping.compile(zeros(1), 0)
    with timeline() as recorded:
        napping.run(zeros(1), steps)
    shares = recorded.shares()
    assert recorded.complete == complete
    assert {span.block for span in recorded.spans} == set(range(16))
    assert shares["slow", "nap"] > 0.5 > shares["slow", "all waits"]
    assert shares["idle", "wait for stage of `pipe` to be filled"] > 0.5
    naps = [span for span in recorded.spans if span.name == "nap" and span.block == 0]
    assert len(naps) == min(steps, 2047)


@pytest.mark.gpu
def test_an_op_is_recorded_only_inside_the_block_and_stays_right():
    require_gpu()
    a = integers(1024, 1024, dtype=torch.bfloat16)
    plain = ops.matmul(a, a)
    with timeline() as recorded:
        assert_equal(ops.matmul(a, a), plain)
    assert 0 < recorded.shares()["math", "epilogue"] < 1
    with refused("recorded nothing"), timeline():
        pass


def test_a_log_whose_clock_wraps_is_decoded_and_exported(tmp_path, monkeypatch):
    known = {1: sites.Site("wait for data", "math", ""), 2: sites.Site("math", "math", "")}
    monkeypatch.setattr(sites, "by_number", lambda: known)
    rows, start = np.zeros((32, profiling.SPANS, 4), np.uint32), 2**32 - 500
    rows[3, :3] = [2, start, 3500, 2000], [1, 500, 1500, 0], [2, start, 3500, 0]
    recorded = Timeline(list(decode(0, rows)))
    assert [(s.warp, s.name, s.start, s.end) for s in recorded.spans] == [
        (3, "math", 0, 2),
        (3, "wait for data", 0.5, 1),
    ]
    assert "25.0%" in str(recorded)
    recorded.save_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event["ph"] == "X"] == [2, 0.5]
    recorded.save_png(tmp_path / "trace.png")
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
