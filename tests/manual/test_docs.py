"""Runs the examples of the README, the manual and the Rust crate."""

import doctest
import re
import sys

import pytest
from support import ROOT, run, shardwell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def having(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@having("pycon")
def test_sessions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(blocks(page, "pycon"))
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session).failed == 0


@having("python")
def test_scripts_and_commands(page, tmp_path):
    """A page's script is its `train.py`, and `$` marks the commands that run after it."""
    (tmp_path / "train.py").write_text("\n".join(blocks(page, "python")))
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.M)
    path = f"PATH={sys.executable.rpartition('/')[0]}:$PATH"
    done = run("bash", "-ec", "\n".join([path, *(commands or ["python train.py"])]), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "ARCHITECTURE.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [it for it in targets if not (page.parent / it).exists()] == []


def test_the_rust_example():
    program = ROOT / "target/debug/examples/regression"
    if not program.exists():
        pytest.skip("`cargo test` has not built the example")
    done = shardwell("run", "--servers", 2, program)
    assert done.stdout.split()[3::4] == ["2.00", "3.00", "3.50", "4.50"], done.stderr
