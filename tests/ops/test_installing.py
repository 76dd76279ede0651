"""Each way to install kvshm, outside the checkout. Dependencies come from the test's own venv."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.faults.sandbox import visit
from tests.support.servers import wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def run(*command, cwd, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


class Venv:
    def __init__(self, folder, borrow=True):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        if borrow:  # all but kvshm itself, and no .pth file, which could lead to the checkout
            (borrowed := folder / "borrowed").mkdir()
            for entry in Path(site.getsitepackages()[0]).iterdir():
                if "kvshm" not in entry.name:
                    (borrowed / entry.name).symlink_to(entry)
            (self.site / "borrowed.pth").write_text(f"{borrowed}\n")

    def install(self, *arguments, **env):
        """Returns the names of what pip installed."""
        command = "--python", self.python, "install", "-q", "--report", "report.json", *arguments
        run(*PIP, *command, cwd=self.folder, **env)
        report = json.loads((self.folder / "report.json").read_text())
        return [item["metadata"]["name"] for item in report["install"]]

    def run_main_job(self):
        where = run(self.python, "-c", "import kvshm; print(kvshm.__file__)", cwd=self.folder)
        assert where.strip() == str(self.site / "kvshm/__init__.py")
        assert (self.site / "kvshm/py.typed").exists()
        assert run(self.python.with_name("kvshm"), "--version", cwd=self.folder).startswith("kvshm")
        output = run(self.python, ROOT / "examples/share_tensors.py", cwd=self.folder)
        assert "loaded 1024 tokens, every byte equal" in output
        return output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a clone would have it, with nothing built."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in ("init", "-q"), ("add", "."), (*author, "commit", "-q", "--no-verify", "-m", "all"):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """As for a release: the sdist first, and the wheel from it."""
    tools = Venv(tmp_path_factory.mktemp("build"), borrow=False)
    tools.install("build")
    run(tools.python, "-m", "build", "--outdir", "dist", repository, cwd=tools.folder)
    return {path.suffix: path for path in (tools.folder / "dist").iterdir()}


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_each_form_installs_alone_and_runs_the_main_job(form, built, repository, tmp_path):
    source = {"wheel": built[".whl"], "sdist": built[".gz"], "git": f"git+file://{repository}"}
    venv = Venv(tmp_path)
    assert venv.install("--no-cache-dir", source[form]) == ["kvshm"]
    assert {path.name.partition("-")[0] for path in venv.site.iterdir()} == {
        "borrowed.pth",
        "kvshm",
    }
    assert "fallback" not in venv.run_main_job()


def test_without_a_compiler_the_fallback_runs_the_main_job_and_says_so(built, tmp_path):
    venv = Venv(tmp_path)
    venv.install("--no-cache-dir", built[".gz"], CC=str(tmp_path / "no-compiler"))
    assert not list(venv.site.glob("kvshm/**/*.so"))
    assert "the C copier is not built" in venv.run_main_job()


def test_the_dockerfiles_command_installs_a_server_without_torch(repository, tmp_path):
    (line,) = re.findall(r"^RUN (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    venv = tmp_path / "kvshm"
    command = line.replace("/source", str(repository)).replace("/opt/kvshm", str(venv))
    run(*command.split(), cwd=tmp_path, PYTHON=sys.executable)
    assert not list(venv.glob("lib/*/site-packages/torch*"))
    megabytes = int(run("du", "-sm", venv, cwd=tmp_path).split()[0])
    print(f"the server's environment has {megabytes} MiB")
    assert megabytes < 250

    kvshm, url = venv / "bin/kvshm", f"ipc://{tmp_path}/s"
    flags = "--host", url, "--http-port", "0", "--l1-size-gb", "64MiB", "--l2", tmp_path / "l2"
    with subprocess.Popen([kvshm, "server", *flags], cwd=tmp_path) as server:
        try:
            wait_until(lambda: subprocess.run([kvshm, "status", "--url", url]).returncode == 0)
            assert run(*visit(url, "mapped", "ring"), cwd=ROOT) == "mapped works\nring works\n"
            assert re.search(r"ok +C copier", run(kvshm, "doctor", "--url", url, cwd=tmp_path))
        finally:
            server.terminate()
    bench = subprocess.run([kvshm, "bench"], capture_output=True, text=True)
    assert "kvshm: this command needs the package torch" in bench.stderr


@pytest.mark.vllm
def test_installing_beside_vllm_changes_none_of_its_packages(built, tmp_path):
    venv = Venv(tmp_path)
    assert venv.install(built[".whl"]) == ["kvshm"]
    code = "from vllm.plugins import load_plugins_by_group as l; print(*l('vllm.general_plugins'))"
    assert "kvshm" in run(venv.python, "-c", code, cwd=tmp_path).split()


@pytest.mark.parametrize("bindings", ["12.9.4", "13.0.3"])
def test_the_cuda_bindings_that_a_cuda_torch_brought_stay_as_they_are(bindings, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (ours,) = (name for name in project["dependencies"] if name.startswith("cuda"))
    venv = Venv(tmp_path, borrow=False)
    venv.install(f"cuda-bindings=={bindings}")
    assert "cuda-bindings" not in venv.install("--dry-run", ours)
