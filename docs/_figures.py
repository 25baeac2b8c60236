"""Draw the manual's pictures by running its examples: `python docs/_figures.py [page.md | notebook.ipynb ...]`.

A picture that a page's example saves, and that the page shows from `figures/`, is written there.
A notebook is stored with its outputs.
"""

import base64
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from markdown_it import MarkdownIt
from PIL import Image

DOCS = Path(__file__).parent


def draw(page: Path) -> None:
    text = page.read_text()
    code = "\n".join(token.content for token in MarkdownIt().parse(text) if token.info == "python")
    if "savefig" not in code:
        return
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"MPLBACKEND": "agg", "WANDB_ERROR_REPORTING": "false"}
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, check=True)
        for picture in Path(folder).glob("*.png"):
            if f"(figures/{picture.name})" in text:
                (DOCS / "figures" / picture.name).write_bytes(with_palette(picture.read_bytes()))


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()  # the kernel would add its version of Python
    nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
    notebook.metadata = metadata
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("name") == "stderr":  # progress bars and warnings belong on the terminal
                print(output.text, file=sys.stderr)
                cell.outputs.remove(output)
            elif picture := output.get("data", {}).get("image/png"):
                output.data["image/png"] = base64.b64encode(with_palette(base64.b64decode(picture))).decode()
    nbformat.write(notebook, path)


def with_palette(png: bytes) -> bytes:
    """The same picture in 256 colours, which takes a third of the room."""
    file = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize().save(file, "png", optimize=True)
    return file.getvalue()


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("notebooks/*.ipynb")]):
        if path.suffix == ".ipynb":
            execute(path)
        else:
            draw(path)
