"""What mypy, and so an editor, makes of a user's file."""

import inspect
import re

import pytest

import tilekit
from tests.support import python
from tilekit import debug, ops, runtime

# A user has none of this project's settings. torch is skipped only to save time.
SETTINGS = "[mypy]\nfollow_imports = silent\n[mypy-torch.*,matplotlib.*]\nfollow_imports = skip\n"
KERNEL = """
import tilekit as tk
from cutlass import cute
from tilekit import debug, ldst, mma, ops, runtime, tma, warp

@cute.kernel
def kernel(x: cute.Tensor, a: tma.Map, pipe: tk.Pipeline, acc: mma.Accumulator) -> None:
"""
# A call, a word of it, and that word misspelt.
CALLS = [
    ('ldst.ldg128(x, index=0, cache="cs")', "cache", "cach"),
    ('ldst.ldg128(x, index=0, cache="cs")', "cs", "sc"),
    ('ldst.stg32(x, 1, index=0, l2="evict_first")', "first", "frist"),
    ('ldst.lds64(x, index=0, order="acquire")', "acquire", "aquire"),
    ('ldst.atomic.add(x, 1, index=0, scope="cta")', "cta", "block"),
    ('warp.reduce(1.0, "max")', "max", "maximum"),
    ('tk.fence.async_proxy("global")', "global", "gmem"),
    ("tk.Pipeline(a, stages=4, consumer=tk.Role(4))", "consumer", "consumers"),
    ('tma.store(a[0, 0], x, reduce="add")', "add", "sum"),
    ("tma.Outbox(a, per_warp=True)", "per_warp", "perwarp"),
    ('tma.Map(x, (64, 64), fill="nan")', "nan", "NaN"),
    ("acc.mma(x, x, release=pipe.wait())", "release", "releases"),
    ("tk.Team().launch(x, grid=1, use_pdl=True)", "use_pdl", "usepdl"),
    ("(2 * acc.read() + 1).store(x, where=None)", "where", "were"),
    ('acc.read().reduce("min", 1)', "min", "least"),
]


def callables(module, prefix):
    """An expression for each of tilekit's callables that a module or its submodules export."""
    for name in getattr(module, "__all__", vars(module)):
        value = getattr(module, name)
        if inspect.ismodule(value) and hasattr(module, "__all__"):
            yield from callables(value, f"{prefix}.{name}")
        elif callable(value) and value.__module__.startswith("tilekit."):
            plain = inspect.isroutine(value) or inspect.isclass(value)
            yield f"{prefix}.{name}" + ("" if plain else ".__call__")


PACKAGES = {"tk": tilekit, "debug": debug, "ops": ops, "runtime": runtime}
NAMES = [name for prefix, package in PACKAGES.items() for name in callables(package, prefix)]


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What mypy says of each line of one kernel."""
    folder = tmp_path_factory.mktemp("typing")
    body = [line for call, word, typo in CALLS for line in (call, call.replace(word, typo))]
    body += [f"reveal_type({name})" for name in NAMES]
    source = KERNEL + "".join(f"    {line}\n" for line in body)
    (folder / "user.py").write_text(source)
    (folder / "mypy.ini").write_text(SETTINGS)
    options = "--config-file", folder / "mypy.ini", "--cache-dir", folder
    result = python("-m", "mypy", *options, folder / "user.py", timeout=280)
    assert "checked 1 source file" in result.stdout, result.stdout + result.stderr
    messages = dict.fromkeys(body, "")
    for number, message in re.findall(r"user\.py:(\d+): (.*)", result.stdout):
        messages[source.splitlines()[int(number) - 1].strip()] += message
    return messages


# These are two tests and not many, since each worker that gets one runs mypy again.
def test_a_misspelt_option_in_a_kernel_is_an_error(said):
    for call, word, typo in CALLS:
        assert said[call] == ""
        assert re.match(f"error: .*{typo}", said[call.replace(word, typo)]), call


def test_each_public_callable_has_a_signature(said):
    assert {"tk.ldst.ldg128.__call__", "tk.ldst.atomic.add.__call__", "ops.matmul"} <= set(NAMES)
    signature = re.compile(r'note: Revealed type is "(Overload\()?def (\[.*?\] )?\((?!\*Any)')
    revealed = {name: said[f"reveal_type({name})"] for name in NAMES}
    assert {name: text for name, text in revealed.items() if not signature.match(text)} == {}
