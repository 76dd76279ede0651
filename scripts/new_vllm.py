"""Print the work that a new release of vLLM asks of kvshm. It exits 1 if there is any.

From the repository's root: `.venv/bin/python -m scripts.new_vllm 0.37.0`. The release is installed
under .venv/extras unless it is there. docs/contributing/vllm-releases.md says what to do next.
"""

import argparse
import ast
import difflib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from kvshm.connector.vllm.compat import releases
from kvshm.connector.vllm.compat.relied_on import RELIED_ON

_EXTRAS = Path(sys.prefix, "extras")
_CONNECTOR = "distributed/kv_transfer/kv_connector/v1/base.py"

Work = dict[str, list[str]]  # by heading


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="such as 0.37.0")
    newest = "{}.{}.0".format(*releases.NEWEST)
    parser.add_argument("--since", default=newest, help="the release to compare it with")
    parser.add_argument("--diff", action="store_true", help="show how each function has changed")
    arguments = parser.parse_args()
    old, new = installed(arguments.since), installed(arguments.release)
    work = unclassified_in(new) | changes(old / "vllm", new / "vllm", arguments.diff)
    for heading, items in work.items():
        print(f"{heading}: {len(items) or 'none'}", *(f"  {item}" for item in items), sep="\n")
    return any(work.values())


def installed(release: str) -> Path:
    if len(number := releases.number(release)) < 2:
        sys.exit(f"{release!r} is not a release of vLLM; give one such as 0.37.0")
    folder = _EXTRAS / "vllm-{}.{}".format(*number)
    command = [str(Path(__file__).with_name("install.sh")), "release", sys.prefix, release]
    if not folder.is_dir() and subprocess.run(command).returncode:
        sys.exit(f"cannot install vLLM {release}; check that it has been published")
    return folder


def unclassified_in(folder: Path) -> Work:
    """A process can import only one release, so another one looks."""
    env = {"PYTHONPATH": str(folder), "VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    code = "import json, scripts.new_vllm as s; print(json.dumps(s.unclassified()))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)
    return json.loads(output.splitlines()[-1])


def unclassified() -> Work:
    from kvshm.connector.vllm.keys import request_fields
    from kvshm.connector.vllm.weights import calls

    lists = {
        "Names that compat/manifest.py declares and the release lacks": _missing_names,
        "Fields to classify in keys/field_table.py": _unclassified_fields,
        "Request fields to classify in keys/request_fields.py": request_fields.unclassified,
        "Worker methods to classify in weights/calls.py": calls.unclassified,
    }
    work = {}
    for heading, find in lists.items():
        try:
            work[heading] = list(find())
        except Exception as error:  # the other lists are still of use
            work[heading] = [f"they cannot be listed: {error!r}"]
    return work


def _missing_names() -> list[str]:
    import vllm

    from kvshm.connector.vllm.compat import manifest

    return manifest.missing(vllm.__version__)


def _unclassified_fields() -> list[str]:
    from kvshm.connector.vllm.keys import fields
    from tests.engine.configs import declared_fields

    return [
        f"{path}.{name}".lstrip(".")
        for path, declared in declared_fields().items()
        for name in sorted(declared.keys() - fields.classified(path))
    ]


def changes(old: Path, new: Path, shows_diffs: bool) -> Work:
    changed = []
    for file, functions in RELIED_ON.items():
        for name, meaning in functions.items():
            before, after = (definitions(root / file).get(name, "") for root in (old, new))
            if before != after or not after:
                lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
                diff = "".join(f"\n      {line}" for line in list(lines)[2:]) if shows_diffs else ""
                changed.append(f"{file}: {name}{'' if after else ' (gone)'}\n    {meaning}{diff}")
    hooks = definitions(new / _CONNECTOR).keys() - definitions(old / _CONNECTOR).keys()
    return {
        "New variables, of which those that change KV go in keys/field_table.py": sorted(
            variables(new) - variables(old)
        ),
        "New hooks of the connector": sorted(hooks),
        "Changed functions whose meaning kvshm relies on": changed,
    }


@functools.cache
def definitions(path: Path) -> dict[str, str]:
    """The code of a file's functions and methods by name, without comments or docstrings."""
    found = {}
    for top in ast.parse(path.read_text()).body if path.exists() else ():
        prefix, nodes = (f"{top.name}.", top.body) if isinstance(top, ast.ClassDef) else ("", [top])
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                node.body = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()]
                found[prefix + node.name] = ast.unparse(node)
    return found


def variables(root: Path) -> set[str]:
    nodes = ast.walk(ast.parse((root / "envs.py").read_text()))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {x for x in texts if isinstance(x, str) and x.startswith("VLLM_") and x.isidentifier()}


if __name__ == "__main__":
    sys.exit(main())
