"""Every link between the pages leads somewhere."""

import re

from devtool.environment import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
        for link, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
            target = page.parent / (link or page.name)
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}#{anchor}"
