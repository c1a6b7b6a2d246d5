"""The manual names what exists, and leaves nothing public out."""

import functools
import inspect
import re

import pytest

import tilekit
from tests.support import ROOT

ROWS = [
    line.split("|")[1]
    for line in (ROOT / "docs/reference.md").read_text().splitlines()
    if line.startswith("| `")
]
CALLS = [call for row in ROWS for call in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", row)]
# Checks for the authors of primitives, and errors, which the reference has no row for.
UNLISTED = re.compile(r"warp\.(require_|called_by)|UsageError|KernelFault")


@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_each_name_and_keyword_of_the_reference_exists(name, arguments):
    found = functools.reduce(getattr, name.split("."), tilekit)
    for keyword in re.findall(r"(\w+)=", arguments):
        assert keyword in inspect.signature(found).parameters


def test_each_public_name_is_in_the_reference():
    public = list(tilekit.__all__)
    for package in "ldst", "tma", "mma", "warp":
        public += [f"{package}.{name}" for name in getattr(tilekit, package).__all__]
    listed = [name for name, _ in CALLS]
    missing = [
        name
        for name in public
        if not UNLISTED.match(name) and not any(f"{row}.".startswith(f"{name}.") for row in listed)
    ]
    assert missing == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_kernel_in_the_readme_is_the_examples():
    (kernel,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert kernel in (ROOT / "examples/gemm.py").read_text()
