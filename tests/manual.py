"""Runs the examples of a page of the manual. As a program, it runs the page that is its argument, in this folder.

Each `sh`, `python` and `toml` block runs, in order, and so do the `$ ` lines of each `console` block. A `toml` block is
a suite, and the `python` blocks share their names. A comment on the line before a block changes that:

    <!-- needs: board -->       It is left out. So is one that needs a camera or a gpu.
    <!-- needs: checkout -->    It finds samples/ and scripts/. No other block does, since `pip install` brings neither.
    <!-- needs: torch -->       It gets the packages of the zoo's environment. So does one that needs ultralytics.
    <!-- exits: 1 -->           It must end with that status.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"((?:^ *<!-- \w+: .* -->\n)*)^ *```(\w*)\n((?s:.*?))^ *```", re.MULTILINE)
HARDWARE = {"board", "camera", "gpu"}
PACKAGES = {"torch", "ultralytics"}
NOT_RUN = {"text", "json"}

# CI's other steps run the targets of make and the ways to install.
_PRELUDE = f'pip() {{ :; }}; make() {{ command make -n -C "{ROOT}" "$@" >/dev/null; }}\n'
_PROGRAMS = {
    "dla-toolkit": "from dla_toolkit.cli import main; main()",
    "polygraphy": "from polygraphy.tools import main; raise SystemExit(main())",
    "yolo": "from ultralytics.cfg import entrypoint; entrypoint()",
}


class Block(NamedTuple):
    language: str
    text: str
    needs: frozenset[str]
    status: int


def blocks(page):
    for comments, language, text in BLOCK.findall(page.read_text()):
        marks = dict(re.findall(r"(\w+): (.*) -->", comments))
        needs = frozenset(marks.get("needs", "").replace(",", " ").split())
        yield Block(language, textwrap.dedent(text), needs, int(marks.get("exits", 0)))


def examples(page):
    return [block for block in blocks(page) if block.language not in NOT_RUN and not block.needs & HARDWARE]


def needs_packages(page):
    return any(block.needs & PACKAGES for block in examples(page))


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def run_page(page, folder, example, packages=None):
    """Reference pages start beside a copy of `example`. The README and the guides start in it, as they tell readers."""
    tools, start = folder / "tools", folder / "work"
    shutil.copytree(example, start / "example")
    tools.mkdir()
    for name, code in _PROGRAMS.items():
        (tools / name).write_text(f"#!{sys.executable}\n{code}\n")
        (tools / name).chmod(0o755)
    if packages:
        (tools / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(packages)!r})")
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(tools),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
        # Starting Python is most of the cost, so all pages share one cache of bytecode.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
    }
    cwd = start if page.parent.name == "docs" else start / "example"
    command = [sys.executable, "-u", "-c", f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')", page]
    return subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _script(block):
    if block.language == "toml":
        Path("suite.toml").write_text(block.text)
        return "dla-toolkit suite suite.toml"
    if block.language == "console":
        return "\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", block.text, re.MULTILINE))
    return block.text


def _run(block, names):
    if block.language == "python":
        exec(block.text, names)
    elif (status := subprocess.run(["bash", "-ec", _PRELUDE + _script(block)]).returncode) != block.status:
        sys.exit(f"The status is {status}, not {block.status}.")


def main(page):
    names = {"__name__": "__main__"}
    for block in examples(page):
        print(f"--- {block.text.splitlines()[0]}")
        links = [Path(name) for name in ("samples", "scripts") if "checkout" in block.needs]
        for link in links:
            link.symlink_to(ROOT / link)
        _run(block, names)
        for link in links:
            link.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
