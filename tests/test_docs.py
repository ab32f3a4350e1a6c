"""The manual stays true: its code runs, its links lead somewhere, and its generated page is current."""

import functools
import re
from importlib import import_module

import pytest

from attnmux import limits
from attnmux.backends import registry
from tests import support_table
from tests.pages import PAGES, ROOT, python_blocks
from tests.test_public_api import MODULES

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_its_code_runs(page, monkeypatch):
    monkeypatch.setattr(registry, "_entries", functools.cache(registry._entries.__wrapped__))  # a page may register
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page.read_text(encoding="utf-8")):
        exec(compile(block, str(page), "exec"), namespace)


@each_page
def test_its_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.render(), "docs/support.md is stale: run `make support`"


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: (.+)\.(\w+)$", prose(ROOT / "docs" / "api.md"), re.MULTILINE)
    on_the_page = [getattr(import_module(module), name) for module, name in listed]
    for module in map(import_module, MODULES):
        assert [name for name in module.__all__ if getattr(module, name) not in on_the_page] == []


def test_the_stated_limits_are_the_real_ones():
    rows = dict(re.findall(r"^\| (.*) \| (2\^\d+(?: - 1)?) \|$", prose(ROOT / "docs" / "concepts.md"), re.MULTILINE))
    stated = [2 ** int(text[2:4]) - text.endswith("- 1") for text in rows.values()]
    assert stated == [value for name, value in vars(limits).items() if name.startswith("MAX_")]
