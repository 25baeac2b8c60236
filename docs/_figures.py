"""Draw the manual's pictures by running its examples: `python docs/_figures.py [page.md ...]`.

A picture that a page's example saves, and that the page shows from `figures/`, is written there.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from markdown_it import MarkdownIt
from PIL import Image

DOCS = Path(__file__).parent


def draw(page: Path) -> None:
    text = page.read_text()
    code = "\n".join(token.content for token in MarkdownIt().parse(text) if token.info == "python")
    if "savefig" not in code:
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=os.environ | {"MPLBACKEND": "agg"}, check=True)
        for picture in Path(folder).glob("*.png"):
            if f"(figures/{picture.name})" in text:
                # A palette takes a third of the room.
                Image.open(picture).convert("RGB").quantize().save(DOCS / "figures" / picture.name, optimize=True)


if __name__ == "__main__":
    for page in [*map(Path, sys.argv[1:])] or sorted(DOCS.glob("*.md")):
        draw(page)
