"""The manual stays true to the program."""

import re
from pathlib import Path

import pytest
import typer.main

from kvshm._cli import app, lmcache_flags
from kvshm.connector.vllm import settings

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_the_reference_has_every_command_and_server_flag_with_its_default():
    commands = typer.main.get_command(app).commands
    assert not [name for name in commands if f"`kvshm {name}" not in REFERENCE]
    documented = dict(re.findall(r"^\| `(--[\w-]+)` \| `?([^`| ]+)", REFERENCE, re.MULTILINE))
    flags = {option.opts[0]: str(option.default).lower() for option in commands["server"].params}
    assert documented.keys() == flags.keys()
    for flag, default in documented.items():
        assert flags[flag] in (default.lower(), f"{default}.0"), flag


def test_the_manual_has_every_key_status_field_and_lmcache_flag(start_server, tmp_path):
    server = start_server("--l2", (tmp_path / "l2").as_uri())
    manual = REFERENCE + (ROOT / "docs/from-lmcache.md").read_text()
    quoted = set(re.findall(r"`([\w.*-]+)`", manual))
    families = tuple(name[:-1] for name in quoted if name.endswith(("_*", ".*")))
    names = [*settings._KEYS, *settings._REQUEST_KEYS, *server.status()]
    names += [name for name, flag in lmcache_flags.FLAGS.items() if flag.is_refused]
    assert not [name for name in names if name not in quoted and not name.startswith(families)]


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_the_pages_program_runs(page):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(program, {})


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
