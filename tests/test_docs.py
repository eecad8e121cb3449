"""The manual's links lead somewhere, and its reference names every setting and option."""

import re
from pathlib import Path

import msgspec
import pytest
import typer

from tokenbook.cli.app import build_cli
from tokenbook.config.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_code_blocks(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_settings_reference_has_every_key():
    tables = msgspec.json.schema(Settings)["$defs"].values()
    keys = {key for table in tables for key in table["properties"]}
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert {"timezone", "spike_factor"} < keys
    assert [key for key in keys if not re.search(rf"`\[*{key}[`\].]", page)] == []


def command_words(command):
    yield from (option for parameter in command.params for option in parameter.opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield name
        yield from command_words(subcommand)


def test_the_manual_has_every_option():
    options = {w for w in command_words(typer.main.get_command(build_cli())) if w.startswith("--")}
    manual = "".join(page.read_text() for page in PAGES)
    assert "--since" in options
    assert [option for option in options if not re.search(rf"{option}\b", manual)] == []
