"""The manual cannot fall behind the product."""

import os
import re
import shlex
from pathlib import Path

import click
import pytest
from ruamel.yaml import YAML
from rules.harness import invoke

from suture.cli.reference import contexts, reference
from suture.pipeline.model import STEP_KINDS, PipelineFile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:^`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = {context.command_path: context for context in contexts()}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """Each fenced block as the file name above it (if any), its language and its text."""
    return BLOCK.findall(page.read_text("utf-8"))


def sessions(language, text):
    """Each command of a shell block, with the lines that it is shown to print."""
    text = text.replace("\\\n", " ")
    if language == "console":
        return [(lines[0], lines[1:]) for part in re.split(r"(?m)^\$ ", text)[1:] if (lines := part.splitlines())]
    return [(line, []) for line in text.splitlines() if language in ("sh", "text")]


def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file, language, text in blocks(ROOT / "docs" / "tutorial.md"):
        if file:
            Path(file).parent.mkdir(exist_ok=True)
            Path(file).write_text(text, "utf-8")
            continue
        for command, shown in sessions(language, text):
            program, *arguments = shlex.split(command, comments=True)
            if program == "cd":
                os.chdir(*arguments)
                continue
            printed = invoke(*arguments, status=3 if "exits with 3" in command else 0).output.splitlines()
            assert [line for line in shown if line != "..." and line not in printed] == [], command
    assert (tmp_path / "clinic.zip").exists() and (tmp_path / "clinic-job" / "run.sh").exists()


def test_the_command_reference_is_current():
    is_current = (ROOT / "docs" / "commands.md").read_text("utf-8") == reference()
    assert is_current, "Run: make docs"


@each_page
def test_commands_shown_exist_and_take_the_options_shown(page):
    for command, _ in (session for _, language, text in blocks(page) for session in sessions(language, text)):
        if not command.startswith("suture "):
            continue
        words = shlex.split(re.split(r" [|>&]", command)[0], comments=True)
        plain = [word for word in words if not word.startswith("-")]
        path = max((" ".join(plain[:n]) for n in range(1, 5) if " ".join(plain[:n]) in COMMANDS), key=len)
        assert not isinstance(COMMANDS[path].command, click.Group), command
        known = {flag for c in (COMMANDS[path], COMMANDS["suture"]) for p in c.command.params for flag in p.opts}
        known |= {flag for option in COMMANDS[path].command.params for flag in option.secondary_opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, command


@each_page
def test_pipelines_shown_are_valid(page):
    for _, language, text in blocks(page):
        shown = YAML(typ="safe").load(text) if language == "yaml" else None
        if isinstance(shown, list) and all("name" in step for step in shown):
            shown = {"steps": shown}
        if isinstance(shown, dict) and shown.keys() & PipelineFile.model_fields.keys():
            PipelineFile.model_validate({"format": 1, "name": "shown"} | shown)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}, f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("kind", [kind.kind for kind in STEP_KINDS])
def test_every_kind_of_step_is_in_the_table_of_steps(kind):
    assert f"`{kind}:`" in (ROOT / "docs" / "pipelines.md").read_text("utf-8")
