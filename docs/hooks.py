"""MkDocs hooks that bring the README, and the other files that the manual links to, into the site.

The pages are written to be read in the repository, so their links leave `docs/`, which a site's links cannot.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

_ROOT = Path(__file__).parent.parent
_TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
_LANGUAGES = {".py": "python", ".cu": "cpp", ".cuh": "cpp", ".toml": "toml"}
_LOCAL_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")  # It leaves out a link's anchor, and matches no URL.


def on_files(files, config):
    """Adds the top-level pages, and a listing of each source file or folder that some page links to."""
    for path, uri in _TOP_PAGES.items():
        files.append(File.generated(config, uri, content=(_ROOT / path).read_text(encoding="utf-8")))
    linked = set()
    for file in files.documentation_pages():
        linked.update(_target(file.src_uri, link) for link in _LOCAL_LINK.findall(file.content_string))
    for path in sorted(linked):
        if _uri(path).startswith("source/") and (_ROOT / path).exists():
            files.append(
                File.generated(config, _uri(path), content=_listing(path), inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files


def on_page_markdown(markdown, page, config, files):
    """Points a page's links at the places that their targets have in the site."""
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown

    def moved(link):
        target = _target(uri, link[0])
        return _uri(target) if (_ROOT / target).exists() else link[0]

    return _LOCAL_LINK.sub(moved, markdown)


def _target(page_uri, link):
    """Returns the path in the repository that a page's link leads to."""
    folder = "" if page_uri in _TOP_PAGES.values() else "docs"
    return posixpath.normpath(posixpath.join(folder, link))


def _uri(path):
    """Returns the place in the site of a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _TOP_PAGES.get(path, f"source/{path}.md")


def _listing(path):
    source = _ROOT / path
    files = [source]
    if source.is_dir():
        files = sorted(file for file in source.iterdir() if file.suffix in _LANGUAGES)
    parts = [f"# {path}"]
    for file in files:
        if source.is_dir():
            parts.append(f"## {file.name}")
        parts.append(f"````{_LANGUAGES.get(file.suffix, 'text')}\n{file.read_text(encoding='utf-8')}````")
    return "\n\n".join(parts)
