"""The manual's examples and the notebooks run as written. Blocks marked `console` need your own data or machines."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

from offrl.cli import COMMANDS, main

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, text in EXAMPLES[page]:
        if language == "python":
            exec(compile(text, page, "exec"), names)
            assert "offrl" in names
        for line in re.findall(r"^offrl (.*)", text, re.MULTILINE) if language == "sh" else ():
            main(shlex.split(line, comments=True))
            assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "docs" / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_leave_no_files(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    assert notebook.cells[-1].outputs
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_reference_has_every_command():
    reference = PAGES["reference.md"].read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"`{name}`" not in reference] == []
