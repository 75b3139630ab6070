"""The manual's links lead somewhere, and the README leads to every page."""

import re

from tests.docs.manual import PAGES


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """The file and the anchor of each link within the checkout."""
    return [((page.parent / path).resolve() if path else page, anchor)
            for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page))]


def anchors(page):
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"(?m)^#+ (.*)", prose(page))}


def test_links_lead_to_files_and_headings():
    broken = [(page.name, target.name, anchor) for page in PAGES for target, anchor in links(page)
              if not target.exists() or (anchor and anchor not in anchors(target))]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert not set(others) - {target for target, _ in links(readme)}
