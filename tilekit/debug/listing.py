"""The kernels of a PTX module, as lists of instructions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_COMMENT = re.compile(r"//.*")
_TOKEN = re.compile(
    r"""\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*
      | (?P<brace>[{}])
      | (?P<label>[\w$]+)\s*:(?!:)
      | (?:@(?P<guard>!?[\w%$]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s][^,]*", re.DOTALL)
_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$.]*")


@dataclass(frozen=True, eq=False)
class Instruction:
    """`@guard opcode operands;`, with the `file:line` that the PTX gives for it."""

    opcode: str
    operands: tuple[str, ...]
    guard: str | None
    where: str | None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def modifiers(self) -> list[str]:
        return self.opcode.split(".")[1:]

    @property
    def outputs(self) -> list[str]:
        first = next(iter(self.operands), "[")
        reads_only = self.name in ("bra", "brx", "nanosleep") or (
            self.name in ("bar", "barrier") and "red" not in self.modifiers
        )
        # Of Blackwell's instructions, only the load writes registers.
        reads_only |= self.name == "tcgen05" and "ld" not in self.modifiers
        return [] if reads_only or first.startswith("[") else names_in(first)

    @property
    def address(self) -> str:
        """What the first pair of square brackets holds."""
        return next(operand[1:-1] for operand in self.operands if operand.startswith("["))


@dataclass(frozen=True)
class Listing:
    """One kernel."""

    block: tuple[int, ...] | None
    """Its threads along x, y and z, unless they are chosen at run time."""
    instructions: list[Instruction]
    labels: dict[str, int]


def names_in(operand: str) -> list[str]:
    return _NAME.findall(operand)


def blocks(ptx: str) -> dict[str, tuple[int, ...] | None]:
    """The shape of each kernel's block, by the kernel's name."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    for name, header in re.findall(r"\.entry\s+([^\s(]+)([^{]*)", ptx):
        shape = re.search(r"\.reqntid\s+([\d, ]+)", header)
        shapes[name] = (*map(int, shape[1].split(",")), 1, 1)[:3] if shape else None
    return shapes


def kernels(ptx: str) -> Iterator[Listing]:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    entries = re.split(r"\.entry\s", _COMMENT.sub("", ptx))[1:]
    for block, entry in zip(blocks(ptx).values(), entries, strict=True):
        yield Listing(block, *_parse(entry.partition("{")[2], files))


def _parse(body: str, files: dict[str, str]) -> tuple[list[Instruction], dict[str, int]]:
    # Inline PTX repeats its labels, each time within new braces, so a label is named by its scope.
    scopes, where = [0], None
    labels: dict[str, int] = {}
    statements: list[tuple[re.Match[str], list[int], str | None]] = []
    for token in _TOKEN.finditer(body):
        if token["file"]:
            where = f"{files[token['file']]}:{token['line']}" if int(token["line"]) else None
        elif token["brace"]:
            scopes = [*scopes, token.end()] if token["brace"] == "{" else scopes[:-1]
            if not scopes:
                break
        elif token["label"]:
            labels[f"{token['label']}/{scopes[-1]}"] = len(statements)
        elif not token["opcode"].startswith("."):
            statements.append((token, scopes, where))

    instructions = []
    for token, scopes, where in statements:
        operands = [operand.strip() for operand in _OPERAND.findall(token["operands"])]
        if token["opcode"].startswith("bra"):
            candidates = (f"{operands[0]}/{scope}" for scope in reversed(scopes))
            operands = [next(label for label in candidates if label in labels)]
        instructions.append(Instruction(token["opcode"], tuple(operands), token["guard"], where))
    return instructions, labels
