"""The manual stays true to the program."""

import re
from pathlib import Path

import torch
import typer.main
from typer.testing import CliRunner

import kvshm
from kvshm._cli import app, lmcache_flags
from kvshm.connector.vllm import settings
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = sorted((ROOT / "docs").rglob("*.md"))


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


def test_the_references_program_runs():
    (program,) = re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)
    exec(program, {})


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in ROOT / "README.md", *PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES if f"]({page.relative_to(ROOT)})" not in README]


def test_the_pages_for_users_name_no_source_file_test_or_benchmark_script():
    table = README[README.index("| For users") : README.index("| For contributors")]
    pages = ["README.md", *re.findall(r"\]\((.*?)\)", table)]
    internal = r"\b(?:tests|benchmarks|connector|server|transport)/\w+|`\w+\.py`|-m benchmarks"
    found = {page: re.findall(internal, (ROOT / page).read_text()) for page in pages}
    assert not {page: names for page, names in found.items() if names}


def test_the_quick_start_shows_each_line_and_table_of_a_real_status(start_server):
    server, tokens = start_server(), list(range(256))
    with kvshm.connect(server.url, "model") as client:
        client.register([torch.zeros(16, 16, 8)], block_size=16)
        client.lookup(tokens)
        client.store(tokens, range(16)).result(30)
        wait_until(lambda: (now := client.stats())["ready_bytes"] == now["capacity_bytes"])
        status = CliRunner().invoke(app, ["status", "--url", server.url]).output
    _, summary, *tables = status.split("\n\n")
    names = [line.split("  ")[0] for line in summary.splitlines()]
    names += [table.splitlines()[0] for table in tables]
    (shown,) = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    assert not [name for name in names if not re.search("(?m)^" + " +".join(name.split()), shown)]


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
