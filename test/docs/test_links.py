"""Every link between the pages leads somewhere."""

import re

from devtool.environment import ROOT


def test_links():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
        for link in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", text):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
