"""The manual's Python examples, for the tests that run them."""

import re
from typing import Any

from devtool.environment import ROOT


def run_examples(page: str, section: str = "") -> dict[str, Any]:
    """Runs those under one second-level heading, or before the first, and gives their names."""
    first, *sections = (ROOT / "docs" / page).read_text().split("\n## ")
    (text,) = [each for each in sections if each.startswith(f"{section}\n")] if section else [first]
    names: dict[str, Any] = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, names)
    return names
