"""The code blocks of the README and the guides, by the page's file name."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", ROOT / "docs/jetson.md", *ROOT.glob("docs/guides/*.md"))}


def list_blocks(page):
    """Return each block's language, file name and body. A block is a file if its first line is a comment naming one."""
    return re.findall(r"```(\w+)\n(?:# (\S+)\n)?(.*?)```", PAGES[page].read_text(), re.DOTALL)


def list_commands(page):
    """Return the lines of the `sh` blocks of `page`."""
    return [line for language, _, body in list_blocks(page) if language == "sh" for line in body.splitlines()]
