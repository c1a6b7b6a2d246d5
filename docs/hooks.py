"""Makes a site of pages that are written to be read in the repository.

The README and the changelog become pages, and so does each file outside docs/ that a page links
to. A paragraph that is only a link to such a file is followed by the file's text.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
ADOPTED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
ORIGINS = {uri: path for path, uri in ADOPTED.items()}
# Fenced and inline code match first, since `tiles[0](x)` is no link.
LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<target>[^)#:\s]+)(?=[#)])", re.DOTALL)
LONE_LINK = re.compile(r"(?<=\n\n)\[[^]\n]+\]\(([^)#:\s]+)\)(?=\n\n|\n?\Z)")


def resolve(uri, target):
    """The path in the repository that a link on the page `uri` means."""
    origin = ORIGINS.get(uri, f"docs/{uri}")
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), target))


def uri_of(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return ADOPTED.get(path, f"source/{path.lstrip('.')}.md")  # MkDocs skips hidden files.


def is_source(path):
    return uri_of(path).startswith("source/") and (ROOT / path).exists()


def listing(path):
    file = ROOT / path
    text = file.read_text() if file.is_file() else "\n".join(sorted(p.name for p in file.iterdir()))
    return f"````{file.suffix[1:]}\n{text.rstrip()}\n````"


def on_config(config):
    (manual,) = (entry["Manual"] for entry in config.nav if "Manual" in entry)
    pages = sorted(page.name for page in ROOT.glob("docs/*.md"))
    manual += [page for page in pages if page not in manual + config.nav]


def on_files(files, config):
    for path, uri in ADOPTED.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / path)))
    linked = {
        resolve(page.src_uri, match["target"])
        for page in files.documentation_pages()
        for match in LINK.finditer(page.content_string)
        if match["target"]
    }
    for path in filter(is_source, linked):
        files.append(File.generated(config, uri_of(path), content=f"# `{path}`\n\n{listing(path)}"))


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri

    def include(match):
        path = resolve(uri, match[1])
        return f"{match[0]}\n\n{listing(path)}" if is_source(path) else match[0]

    def redirect(match):
        if not match["target"]:
            return match[0]
        destination = uri_of(resolve(uri, match["target"]))
        return "](" + posixpath.relpath(destination, posixpath.dirname(uri) or ".")

    if uri.startswith("source/"):
        return markdown
    return LINK.sub(redirect, LONE_LINK.sub(include, markdown))
