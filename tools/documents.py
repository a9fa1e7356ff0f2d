"""Rewriting the generated parts of pages under docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def replace_section(page, name, text):
    """Put `text` between `<!-- name -->` and `<!-- end -->`."""
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    updated, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text())
    assert count == 1, f"{page} has no section {name}"
    path.write_text(updated)
