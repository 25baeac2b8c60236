"""MkDocs hooks. The site has the repository's layout, so one relative link works here and on a git host."""

import importlib
import inspect
import pkgutil
import posixpath
import re
from pathlib import Path

import griffe
import nbconvert
from mkdocs.structure.files import File, Files

import fnunsup

ROOT = Path(__file__).parent.parent
PUBLISHED = ["*.md", "LICENSE", "docs/**/[!_]*.*", "scripts/**/*.py"]
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
NO_PAGE = {"train", "version"}  # their public names are on the page of `fnunsup`


def public(module):
    """The names in `__all__`. Without one: what the module defines, its types, and what the manual uses of it."""
    if hasattr(module, "__all__"):
        return {name: getattr(module, name) for name in module.__all__}
    used = re.findall(rf"\b{module.__name__.split('.')[-1]}\.(\w+)\(", MANUAL)
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (getattr(value, "__module__", "") == module.__name__ or name.endswith(("Model", "Params")) or name in used)
    }


def with_submodules(module):
    yield module
    for value in filter(inspect.ismodule, public(module).values()):
        yield from with_submodules(value)


def modules():
    parts = [part.name for part in pkgutil.iter_modules(fnunsup.__path__) if part.name[0] != "_"]
    tops = [importlib.import_module(f"fnunsup.{part}") for part in parts if part not in NO_PAGE]
    return [fnunsup, *(module for top in tops for module in with_submodules(top))]


def reference(module):
    blocks = [
        f"# `{module.__name__}`",
        f"::: {module.__name__}\n    options: {{members: false, show_root_heading: false}}",
    ]
    submodules = {part.name for part in pkgutil.iter_modules(getattr(module, "__path__", []))}
    members = public(module)
    links = [f"[`{name}`]({value.__name__}.md)" for name, value in members.items() if inspect.ismodule(value)]
    blocks += ["Modules: " + ", ".join(links)] if links else []
    for name, value in members.items():
        if not inspect.ismodule(value):
            # Read from the source, `nn.unet` is the file and not the function in it.
            blocks.append(f"::: {module.__name__}.{name}" + (f".{name}" if name in submodules else ""))
    return "\n\n".join(blocks)


def on_config(config):
    """The navigation follows docs/index.md: a section for each heading, with the links under it."""
    manual = []
    for section in (ROOT / "docs/index.md").read_text().split("\n## ")[1:]:
        if pages := re.findall(r"\[([^]]+)\]\(([\w-]+\.md|\.\./[\w/]+\.ipynb)\)", section):
            entries = [{name.replace("`", ""): posixpath.normpath(f"docs/{page}")} for name, page in pages]
            manual.append({section.splitlines()[0]: entries})
    api = [{m.__name__: f"reference/{m.__name__}.md"} for m in modules() if m.__name__.count(".") < 2]
    project = ["CONTRIBUTING.md", "CHANGELOG.md"]
    config.nav = [{"Home": "README.md"}, {"Index": "docs/index.md"}, *manual, {"Reference": api}, {"Project": project}]


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(str(path.relative_to(ROOT)) for pattern in PUBLISHED for path in ROOT.glob(pattern))
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    api = [File.generated(config, f"reference/{m.__name__}.md", content=reference(m)) for m in modules()]
    notebooks = [file for path in sorted(ROOT.glob("notebooks/*.ipynb")) for file in notebook_files(path, config)]
    return Files([*theme, *own, *api, *notebooks])


def notebook_files(path, config):
    """A notebook's page and its pictures, from the outputs that it stores."""
    text, resources = nbconvert.MarkdownExporter().from_filename(path, {"unique_key": path.stem})
    yield NotebookPage.generated(config, f"notebooks/{path.name}", content=text)
    for name, picture in resources["outputs"].items():
        yield File.generated(config, f"notebooks/{name}", content=picture)


class NotebookPage(File):
    """Markdown under the notebook's own name, so that a link to the notebook leads to the page."""

    def is_documentation_page(self):
        return True


class FenceExamples(griffe.Extension):
    """Markdown would read a doctest's `>>>` as a quotation."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(?:\n.+)*", "\n```pycon\n\\g<0>\n```", obj.docstring.value)
