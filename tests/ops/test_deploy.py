"""The files in deploy/, each under its own tool, and their commands against the real server."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvshm.connector.vllm.compat import releases
from kvshm.connector.vllm.settings import Settings
from tests.faults.sandbox import visit
from tests.l2.support import PATIENT, load, store
from tests.ops.isolation import in_own_network
from tests.ops.test_serving import fetch
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import KVSHM, free_port, wait_until
from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
UNIT = (DEPLOY / "kvshm.service").read_text()
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(RULES,) = (g["rules"] for g in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"])
VLLMS_METRICS = """
from types import SimpleNamespace
from prometheus_client import Counter, Gauge, Histogram, generate_latest
from kvshm.connector.vllm.connector import KVShmConnector

kinds = {kind: kind for kind in (Counter, Gauge, Histogram)}
config = SimpleNamespace(kv_transfer_config=None)
KVShmConnector.build_prom_metrics(config, kinds, ["model_name", "engine"], {0: ["m", "0"]})
print("", generate_latest().decode(), sep="\\f")
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def containers(name):
    documents = (each for path in MANIFESTS for each in yaml.safe_load_all(path.read_text()))
    pods = (each["spec"]["template"]["spec"] for each in documents if each["kind"] != "Service")
    return [each for pod in pods for each in pod["containers"] if each["name"] == name]


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def answers(url):
    with contextlib.suppress(urllib.error.URLError, ConnectionError):
        return fetch(url)


def server_commands():
    yield from (container["args"] for container in containers("kvshm"))
    yield json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    yield shlex.split(re.search(r"^ExecStart=\S+ (.*)", UNIT, re.MULTILINE)[1])


@pytest.mark.full
@pytest.mark.parametrize("number", range(len(list(server_commands()))))
@in_own_network(shm="256m")
def test_each_servers_command_starts_passes_its_probe_and_serves_its_engines(number):
    arguments = list(server_commands())[number]
    is_pod = "ipc://" in " ".join(arguments)
    configs = (json.loads(container["args"][-1]) for container in containers("vllm"))
    extras = [config["kv_connector_extra_config"] for config in configs] if is_pod else [{}]
    with running(*KVSHM, *arguments, "--l1-size-gb=64MiB", "--shm-group=0"):
        # A pod's probe comes to an address other than localhost.
        wait_until(lambda: answers(f"http://127.0.0.{1 + is_pod}:8080/healthcheck"))
        for extra in extras:
            assert run(*visit(Settings.parse(extra).address.url, "mapped")) == "mapped works\n"


@pytest.mark.full
def test_the_servers_of_the_valkey_manifest_share_through_its_store(start_server):
    service, *_ = yaml.safe_load_all((DEPLOY / "kubernetes/valkey.yaml").read_text())
    address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    (valkey,) = containers("valkey")
    (kvshm,) = (each for each in containers("kvshm") if each.get("env") == valkey["env"])
    (flag,) = (each for each in kvshm["args"] if address in each)
    variable, port = valkey["env"][0]["name"], free_port()
    arguments = [each.replace(f"$({variable})", "dummy") for each in valkey["args"]]
    with running(tool(*valkey["command"]), *arguments, "--bind", "127.0.0.1", "--port", port):
        flags = flag.replace(address, f"127.0.0.1:{port}"), *PATIENT
        one, two = (start_server(*flags, env={variable: "dummy"}) for _ in "12")
        store(one, prompt := tokens_of(0, 512))
        assert load(two, prompt) == 512


def test_the_probes_name_the_health_check_and_the_http_port():
    for container in containers("kvshm"):
        (port,) = container["ports"]
        probes = [value["httpGet"] for name, value in container.items() if name.endswith("Probe")]
        assert probes == [{"path": "/healthcheck", "port": port["name"]}] * 2
        assert port["containerPort"] == 8080


@pytest.mark.full
@in_own_network
def test_a_kubernetes_api_server_accepts_the_manifests(tmp_path):
    run("openssl", "genrsa", "-out", key := tmp_path / "key.pem")
    (tokens := tmp_path / "tokens.csv").write_text("dummy,admin,1,system:masters\n")
    api_server = (
        f"{tool('kube-apiserver')} --etcd-servers=http://127.0.0.1:2379 --cert-dir={tmp_path} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        f"--service-account-key-file={key} --service-account-signing-key-file={key} "
        f"--service-account-issuer=https://localhost --token-auth-file={tokens} "
        "--service-cluster-ip-range=10.0.0.0/24"
    )
    kubectl = [tool("kubectl"), "--server=https://127.0.0.1:6443", "--token=dummy"]
    kubectl += [f"--certificate-authority={tmp_path}/apiserver.crt", f"--cache-dir={tmp_path}"]
    kubectl += ["--kubeconfig=/dev/null", "--warnings-as-errors"]

    def apply(text):
        command = *kubectl, "apply", "--dry-run=server", "--validate=strict", "--filename=-"
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with running(tool("etcd"), f"--data-dir={tmp_path}/etcd"), running(*api_server.split()):
        ready = [*kubectl, "get", "namespace", "default"]
        wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, 100)
        for manifest in MANIFESTS:
            result = apply(manifest.read_text())
            assert (result.returncode, result.stderr) == (0, ""), manifest.name
        mistyped = MANIFESTS[0].read_text().replace("hostPath", "hostpath")
        assert "unknown field" in apply(mistyped).stderr


@pytest.mark.full
def test_systemd_accepts_the_unit(tmp_path):
    (unit := tmp_path / "kvshm.service").write_text(UNIT.replace("/opt/kvshm", sys.prefix))
    assert "kvshm.service" not in run("systemd-analyze", "verify", unit)


@pytest.mark.full
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    queries = (query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES)
    rules = [{"record": f"panel_{n}", "expr": query} for n, query in enumerate(queries)]
    (panels := tmp_path / "panels.yaml").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    said = run(tool("promtool"), "check", "rules", DEPLOY / "alerts.yaml", panels)
    assert re.findall(r"SUCCESS: (\d+) rules", said) == [str(len(RULES)), str(len(rules))]


@pytest.mark.full
def test_every_alert_fires_in_trouble_and_none_in_health(tmp_path):
    steady, rising = "{0}+0x200".format, "0+{0}x200".format
    cases = {  # each series in health, and in trouble
        "up": (steady(1), "1 " + steady(0)),
        "kvshm_capacity_bytes": (steady(1), "1 stale"),
        'vllm:kvshm_state{state="uncached"}': (steady(0), steady(1)),
        'kvshm_engines{state="caching"}': (steady(1), steady(0)),
        'kvshm_engines{state="private"}': (steady(0), steady(1)),
        "kvshm_engines_apart": (steady(0), steady(2)),
        "vllm:kvshm_load_failures_total": (steady(3), rising(60)),
        "kvshm_refused_chunks_total": (steady(3), rising(1)),
        "kvshm_lookup_tokens_total": (rising(100), rising(100)),
        'kvshm_loaded_tokens_by_size_total{times="1"}': (rising(50), rising(50)),
        'kvshm_loaded_tokens_by_size_total{times="2"}': (rising(60), rising(80)),
        "kvshm_l2_healthy": (steady(1), steady(0)),
    }
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    every = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in RULES]
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": both[side]} for name, both in cases.items()
            ],
            "promql_expr_test": [{"expr": firing, "eval_time": "3h", "exp_samples": expected}],
        }
        for side, expected in enumerate([[], every])
    ]
    plan = {"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": tests}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", tmp_path / "plan.yaml")


def assert_metrics_exist(prefix, exposition):
    """With each label's value that a query selects, and each label that it groups by."""
    samples = [s for family in text_string_to_metric_families(exposition) for s in family.samples]
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    checked = set()
    for query in *PANEL_QUERIES, *variables, *(rule["expr"] for rule in RULES):
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query))))
        for index, (name, selector) in enumerate(
            re.findall(rf"(?<![\w:])({prefix}\w+)(?:{{(.*?)}})?", query)
        ):
            wanted = dict(re.findall(r'(\w+)!?="(.*?)"', selector)).items()
            labels = grouped - {"instance"} if index == 0 else set()
            assert any(
                s.name == name and wanted <= s.labels.items() and labels <= s.labels.keys()
                for s in samples
            ), f"{name} in {query}"
            checked.add(name)
    assert len(checked) > 3


def test_every_metric_of_the_server_in_the_dashboard_and_the_rules_exists(start_server, tmp_path):
    server = start_server("--http-port", port := free_port(), "--l2", tmp_path / "l2")
    with Route("mapped").client(server, PagedKV()) as client:
        client.store(tokens_of(0, 256), range(16)).result(20)
        client.lookup(tokens_of(0, 512))
        assert_metrics_exist("kvshm_", fetch(f"http://127.0.0.1:{port}/metrics"))


@pytest.mark.full
@pytest.mark.vllm
def test_every_metric_of_vllm_in_the_dashboard_and_the_rules_exists():
    output = subprocess.check_output([sys.executable, "-c", VLLMS_METRICS], text=True)
    assert_metrics_exist("vllm:kvshm_", exposition := output.partition("\f")[2])
    lines = [line for line in exposition.splitlines(keepends=True) if "vllm:kvshm_" in line]
    command = [tool("promtool"), "check", "metrics"]
    result = subprocess.run(command, input="".join(lines), capture_output=True, text=True)
    # The colon is vLLM's own convention.
    assert not [line for line in result.stderr.splitlines() if "should not contain ':'" not in line]


def test_the_engines_image_takes_a_known_vllm_and_its_check_and_address_hold():
    """No Docker runs here, so this tries the parts of the file that can drift from the code."""
    text = (DEPLOY / "Dockerfile.engine").read_text()
    releases.check_version(re.search(r"^ARG VLLM_IMAGE=\S+:v(\S+)", text, re.MULTILINE)[1])
    run(sys.executable, *shlex.split(re.search(r"^RUN python3 (-c .*)", text, re.MULTILINE)[1]))
    (url,) = {re.search(r"^ENV KVSHM_URL=(.*)", it, re.MULTILINE)[1] for it in (text, DOCKERFILE)}
    assert f'"--host", "{url}"' in DOCKERFILE
