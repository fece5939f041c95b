"""Runs the manual's examples against a simulated provider, and checks its links and its generated reference."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from llmguard.settings import load_settings
from scripts import build_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE_PAGES = sorted(ROOT.glob("docs/reference/*.md"))
OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "training/MODEL_CARD.md"]
CODE_BLOCK = re.compile(r'^(<!-- not run:.*-->\n)?```(\w*)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)
LINK = re.compile(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)")
# The answers to the golden set in docs/evals.md, which must meet the default gate.
GOLDEN_ANSWERS = {"the capital of France?": "Paris", "As JSON: buy 500 AAPL": '{"symbol": "AAPL", "quantity": 500}'}
EXPECTED_OUTPUT = {"tutorial.md": ("0 problems", "1. prompt_template `v2`", "text precedes the JSON", "+Be friendly.")}


def convert_to_python(language, title, code):
    """Convert a code block to Python. The blocks of a page run as one script, so they share variables."""
    if title:
        return f"_write_file({title!r}, {code!r})"
    if language == "sh":
        return f"_subprocess.run(['bash', '-ec', {code!r}], check=True)"
    return code if language == "python" else ""


PRELUDE = """
import pathlib as _pathlib, subprocess as _subprocess
def _write_file(name, text):
    _pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(name).write_text(text)
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, provider, monkeypatch):
    blocks = CODE_BLOCK.findall(page.read_text())
    default_answer = provider.answer
    provider.answer = lambda request: next(
        (answer for question, answer in GOLDEN_ANSWERS.items() if question.encode() in request.body), default_answer
    )
    shutil.copytree(ROOT / "examples", "examples")
    statements = [convert_to_python(*block) for not_run, *block in blocks if not not_run]
    Path("page.py").write_text("\n".join([PRELUDE, *statements]))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    environment = {**os.environ, "OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "test"}
    process = subprocess.run([sys.executable, "page.py"], env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    for text in EXPECTED_OUTPUT.get(page.name, ()):
        assert text in process.stdout
    for not_run, language, _, code in blocks:
        if language == "toml" and not not_run:
            load_settings(tomllib.loads(code))


def list_anchors(page):
    """Return the anchors of the page's headings, and those of the objects that mkdocstrings renders."""
    text = page.read_text()
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    object_paths = re.findall(r"^::: (.+)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings] + object_paths


@pytest.mark.parametrize("page", PAGES + REFERENCE_PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in LINK.findall(CODE_BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target)


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] + REFERENCE_PAGES if f"({page.relative_to(ROOT)})" not in readme] == []


def test_reference_is_up_to_date():
    committed = {page.name: page.read_text() for page in REFERENCE_PAGES}
    generated = {name: build_reference.render_page(name) for name in build_reference.PAGES}
    assert committed == generated, "run `python -m scripts.build_reference`"
