import enum
import functools
import importlib
import math
import os
import sys
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import cutlass
import pytest
import torch

from examples import gemm
from tests.runtime.kernels import axpy, fresh, host_apply
from tilekit.runtime import fingerprint
from tilekit.runtime.fingerprint import Fingerprint

META = torch.empty(8, 8, device="meta")


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


class Pair(NamedTuple):
    first: int
    second: int = 0


@dataclass
class Settings:
    size: int = 1
    names: list = field(default_factory=list)


def closure(value):
    return lambda: value


def with_default(value):
    return lambda x=value: x


def with_attribute(value):
    function = closure(0)
    function.value = value
    return function


def a_class(value):
    class Base:
        @property
        def size(self):
            return value

    return type("Derived", (Base,), {})


@pytest.mark.parametrize(
    "make",
    [
        *(closure, with_default, with_attribute, a_class, Mode, Pair, Settings),
        lambda n: a_class(n)(),
        lambda n: Settings(names=[{"key": {n}}]),
        lambda n: functools.partial(max, n),
        lambda n: functools.cache(closure(n)),
        lambda n: cutlass.cute.jit(closure(n)),
        lambda n: (cutlass.Float16, cutlass.BFloat16)[n - 1],
        lambda n: (torch.float16, torch.bfloat16)[n - 1],
        lambda n: (math.sin, math.cos)[n - 1],
        lambda n: (1, 1.0)[n - 1],
        lambda n: cutlass.Float32(n),
        lambda n: fresh(lambda stream: n),
        range,
    ],
)
def test_equal_values_agree_and_others_differ(make):
    one, again, two = (Fingerprint(make(n)) for n in (1, 1, 2))
    assert one.sure and one.digest == again.digest != two.digest


def imports_when_called():
    import json

    return json


@pytest.mark.parametrize(
    "root",
    [
        lambda: os.environ["SIZE"],
        lambda: os.getenv("SIZE"),
        lambda: time.time(),
        lambda: open("size").read(),
        lambda: globals()["SIZE"],
        lambda: getattr(gemm, "B" + "M"),
        lambda: torch.cuda.get_device_properties(),
        lambda: cutlass.utils.HardwareInfo().get_device_multiprocessor_count(),
        imports_when_called,
        closure(torch.ones(1)),
        closure(open),
        closure(sys.stdout),
    ],
)
def test_what_cannot_be_followed_is_unsure(root):
    assert not Fingerprint(root).sure


def test_tracing_leaves_the_fingerprint_of_a_real_kernel_alone():
    launcher = getattr(gemm.gemm, "launcher", gemm.gemm)
    x = torch.empty(8, 8, dtype=torch.float16, device="meta")
    before = Fingerprint(launcher, gemm.relu)
    fresh(launcher).compile(x, x, x, gemm.relu, arch="sm_90a")
    assert before.sure and before.is_current()
    assert Fingerprint(launcher, gemm.relu).digest == before.digest


def test_target_options_and_versions_are_in_the_key(monkeypatch):
    def key(arch="sm_90a", **options):
        return fresh(axpy, **options).variant(META, META, 1.0, arch=arch).key

    keys = [key(), key("sm_100a"), key(options="--opt-level 1")]
    assert key() == keys[0]
    monkeypatch.setattr(cutlass, "__version__", "0")
    keys.append(key())
    monkeypatch.setattr(fingerprint, "_IMPORTED_SOURCE", b"")
    keys.append(key())
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def run(function):
    y = torch.ones(1)
    fresh(host_apply)(y, function)
    return y.item()


def test_an_unsure_key_traces_again_but_compiles_only_what_is_new(cpu, work, monkeypatch):
    for factor in 2, 3, 2:
        monkeypatch.setenv("FACTOR", str(factor))
        assert run(lambda x: x * int(os.environ["FACTOR"])) == factor
    assert (work.traced, work.compiled) == (3, 2)


@pytest.fixture
def write_helper(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(expression):
        source = f"from cutlass import cute\n@cute.jit\ndef apply(x):\n    return {expression}\n"
        (tmp_path / "a_helper.py").write_text(source)

    yield write
    del sys.modules["a_helper"]


def imported():
    sys.modules.pop("a_helper", None)
    importlib.invalidate_caches()
    helper = importlib.import_module("a_helper")
    return lambda x: helper.apply(x)


def test_an_edited_helper_in_another_file_misses(cpu, work, write_helper):
    for factor, traced in (2, 1), (30, 2), (2, 2):
        write_helper(f"x * {factor}")
        assert (run(imported()), work.traced) == (factor, traced)


def test_a_file_edited_after_its_import_does_not_spoil_the_cache(cpu, write_helper):
    write_helper("x * 2")
    early = imported()
    write_helper("x * 30")
    run(early)  # The DSL traces whatever the file holds now.
    write_helper("x * 2")
    assert run(imported()) == 2
