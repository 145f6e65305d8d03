"""The README's and the manual's examples run, and their links and paths lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("bnfold")]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda p: p.name
)
def test_examples(page, tmp_path):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    printed = []
    for command in "python example.py", *commands(page):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        printed += done.stdout.split()

    # The output that the page shows is the real one, apart from lines with measured numbers.
    for line in "".join(blocks(page, "text")).splitlines():
        if re.match(r"(Changed|Wrote|Inspected|Found|Fold|Folded):|Kept |Rewrote |  /", line):
            assert " ".join(line.split()) in " ".join(printed)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths(page):
    """A path starts at the repository, at the package or, on its own pages, at the linter."""
    text = page.read_text("utf-8")
    starts = [ROOT, ROOT / "bnfold", *([ROOT / "bnfold/lint"] if "lint" in page.name else [])]
    sources = re.findall(r"(?<![\w./-])(?:\w+/)+[\w*]+\.py\b", text)
    others = re.findall(
        r"(?<![\w./-])(?:benchmarks|bnfold|docs|samples|tests)/[\w./*-]*[\w*]", text
    )
    assert [
        path for path in sources + others if not any(any(start.glob(path)) for start in starts)
    ] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
