"""The dashboard, alert rules and manual under docs/, against a real Prometheus that scrapes a real server."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
import torch
import yaml

from benchmarks.harness.metrics import wait_until
from benchmarks.harness.server import ROOT
from strata_vllm.spec import metrics as families
from tests.support.serving import serving
from tests.support.tiny_models import tiny_model

DASHBOARD = json.loads((ROOT / "docs/grafana-dashboard.json").read_text())
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
RULES_FILE = ROOT / "docs/prometheus-alerts.yml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]}
MANUAL = (ROOT / "docs/monitoring.md").read_text()

GROUPING = re.compile(r"\b(?:by|without|on|ignoring|group_left|group_right)\s*\(([^)]*)\)")
SELECTOR = re.compile(r"(?<![\w:.])([a-zA-Z_][\w:]*+)(?!\s*\()(\{[^}]*\})?")  # any name that is not called
OPERATORS = {"and", "or", "unless", "bool", "offset"}

pytestmark = pytest.mark.xdist_group("monitoring")


def selectors(query):
    found = SELECTOR.findall(GROUPING.sub("", query))
    return [(name, matchers) for name, matchers in found if name not in OPERATORS]


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, **params):
        response = httpx.get(f"{self._url}/api/v1/{path}", params=params, trust_env=False, timeout=30)
        assert response.is_success, f"{params}: {response.text}"
        return response.json()["data"]

    def is_ready(self):
        try:
            return httpx.get(f"{self._url}/-/ready", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def query(self, query):
        return self.get("query", query=query)["result"]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def labels(self, selector):
        return {label for series in self.query(selector) for label in series["metric"]}

    def check(self, query, shown=()):
        """Evaluates a query, after which every metric and label that it names, and those `shown`, must exist."""
        result, known = self.query(query), set()
        for name, matchers in selectors(query):
            labels = self.labels(name + matchers)
            assert labels, f"{name}{matchers} was not scraped"
            matched = set(re.findall(r'(\w+)\s*[=!]~?=?\s*"', matchers))
            assert matched <= labels, f"{name} has no label {matched - labels}"
            known |= labels
        named = {*shown, *re.findall(r"\w+", " ".join(GROUPING.findall(query)))}
        assert named <= known, f"{query} has no label {named - known}"
        return result


@contextmanager
def scraping(target, folder):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": [{"job_name": "strata", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}", "--log.level=warn"], cwd=folder) as process:
        try:
            prometheus = Prometheus(f"http://{address}")
            wait_until(lambda: process.poll() is not None or prometheus.is_ready())
            assert process.poll() is None, "Prometheus did not start: see the captured stderr."
            yield prometheus
        finally:
            process.kill()


def promtool(*args, stdin=""):
    return subprocess.run(["promtool", *args], input=stdin, text=True, capture_output=True, timeout=120)


@pytest.fixture(scope="module")
def installed():
    if missing := [name for name in ("prometheus", "promtool") if not shutil.which(name)]:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs {' and '.join(missing)}: apt-get install prometheus")


@pytest.fixture(scope="module")
def rig(installed, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("monitoring"), tiny_model("granitemoe")
    flags = ["--max-model-len", "256", "--strata-cache", "1MiB", "--strata-disk-cache", "1MiB"]
    if torch.cuda.is_available():
        flags += ["--strata-gpus", "0:4GiB"]
    else:
        flags += ["--worker-cls", "tests.support.simulated_card.SimulatedWorker"]
    with (
        serving(model.gguf, folder, *flags, env={"FAULTS": str(folder)}) as (server, endpoint),
        scraping(server.url.removeprefix("http://"), folder) as prometheus,
    ):
        wait_until(lambda: prometheus.query("up == 1"))  # rates need a sample from before the request
        assert prometheus.query("strata_plan_info"), "Strata's metrics are missing from /metrics."
        endpoint.complete(model.reference[0]["prompt"][:2], 2)
        for counter in ("strata_routed_experts_total", "vllm:time_to_first_token_seconds_count"):
            wait_until(lambda counter=counter: prometheus.query(f"rate({counter}[5m]) > 0"))
        yield SimpleNamespace(url=server.url, prometheus=prometheus)


@pytest.fixture(scope="module")
def variables(rig):
    """What Grafana would put in place of each variable, with every one of its values selected."""
    values = {"__rate_interval": "5m"}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            result = rig.prometheus.check(expand(selector, values), shown=[label])
            values[variable["name"]] = "|".join(series["metric"][label] for series in result)
    return values


def expand(query, values):
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


@pytest.mark.parametrize("target", [pytest.param(target, id=f"{title}-{target['refId']}") for title, target in TARGETS])
def test_every_panel_has_data(rig, variables, target):
    legend = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))

    result = rig.prometheus.check(expand(target["expr"], variables))

    assert result
    assert all(math.isfinite(float(series["value"][1])) and legend <= series["metric"].keys() for series in result)


@pytest.mark.parametrize("name", RULES)
def test_every_rule_names_what_exists(rig, name):
    rule = RULES[name]
    rig.prometheus.check(rule["expr"], shown=re.findall(r"\$labels\.(\w+)", str(rule["annotations"])))


def test_the_rules_load_healthy(rig):
    wait_until(lambda: all(rule["health"] != "unknown" for rule in rig.prometheus.rules()))

    assert {rule["name"]: rule["health"] for rule in rig.prometheus.rules()} == dict.fromkeys(RULES, "ok")


def test_the_manuals_hit_rate_is_a_share(rig):
    (query,) = re.findall(r"```promql\n(.*?)```", MANUAL, re.DOTALL)

    (series,) = rig.prometheus.check(query)

    assert 0 <= float(series["value"][1]) <= 1


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("strata_cache_slots / strata_cache_slotz", "strata_cache_slotz was not scraped"),
        ('strata_routed_experts_total{source="vrom"}', "was not scraped"),
        ('strata_stalls_total{gpu=~".*"}', "has no label"),
        ("sum by (card) (strata_cache_slots)", "has no label"),
        ("sum(strata_cache_slots", "parse error"),
    ],
)
def test_a_wrong_query_is_caught(rig, query, complaint):
    with pytest.raises(AssertionError, match=complaint):
        rig.prometheus.check(query)


@pytest.mark.parametrize("name", [family.name for family in families.ALL])
def test_every_family_is_scraped_shown_and_documented(rig, name):
    labels = rig.prometheus.labels(name)
    row = re.search(rf"^\| `{name}` \|([^|]*)\|", MANUAL, re.MULTILINE)

    assert labels, "not scraped"
    assert name in {used for _, target in TARGETS for used, _ in selectors(target["expr"])}, "not in the dashboard"
    assert row, "not in the manual"
    assert labels - {"__name__", "job", "instance"} <= set(re.findall(r"\w+", row[1]))


def test_the_families_follow_prometheus_conventions(rig):
    lines = httpx.get(f"{rig.url}/metrics", trust_env=False).text.splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?strata_", line))

    lint = promtool("check", "metrics", stdin=ours)

    assert ours.count("# TYPE") == len(families.ALL)
    assert lint.returncode == 0, lint.stdout + lint.stderr


def test_the_registry_for_several_api_servers_has_the_families(tmp_path):
    script = """
from prometheus_client import REGISTRY
from vllm.v1.metrics.prometheus import get_prometheus_registry
from strata_vllm.monitoring import exposition
from strata_vllm.spec import metrics as families

exposition.share_with_workers()
exposition.publish([families.SLOTS.sample(7, gpu="3")])
registry = get_prometheus_registry()
assert registry is not REGISTRY
assert registry.get_sample_value("strata_cache_slots", {"gpu": "3"}) == 7
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PROMETHEUS_MULTIPROC_DIR": tmp_path}, check=True)


FREE, CHUNK = 'strata_vram_free_bytes{gpu="3"}', 'strata_prompt_chunk_tokens{gpu="3"}'
SHED, SLOTS = 'strata_cache_pages_shed_total{gpu="3"}', 'strata_cache_slots{gpu="3"}'
OUT_OF_MEMORY, GENERATED = 'strata_out_of_memory_total{gpu="3"}', "vllm:generation_tokens_total{}"
ON_CPU = 'strata_routed_experts_total{gpu="3",source="cpu"}'
HEALTHY = {  # half an hour, in promtool's notation: start+step x minutes
    FREE: "800+0x30",
    CHUNK: "8192+0x30",
    SHED: "5+0x30",
    SLOTS: "100+0x30",
    OUT_OF_MEMORY: "1+0x30",
    GENERATED: "0+600x30",
    ON_CPU: "0+100x30",
    'strata_routed_experts_total{gpu="3",source="vram"}': "0+600x30",
    'strata_routed_experts_total{gpu="3",source="fetched"}': "0+300x30",
    'strata_vram_ledger_bytes{gpu="3",item="reserve"}': "700+0x30",
    'strata_vram_ledger_bytes{gpu="3",item="slots"}': "9000+0x30",
    'strata_plan_info{gpu="3"}': "1+0x30",
    "strata_stalls_total{}": "0+0x30",
}


@pytest.mark.parametrize(
    ("changes", "alert"),
    [
        ({}, None),
        ({FREE: "800+0x28 50 50"}, None),
        ({FREE: "50+0x30"}, "StrataUnderReserve"),
        ({SHED: "0+0x26 9+0x3"}, None),
        ({SHED: "0+1x30"}, "StrataSheddingPages"),
        ({OUT_OF_MEMORY: "0+0x28 1 1"}, "StrataOutOfMemory"),
        ({"strata_stalls_total{}": "0+0x28 1 1"}, "StrataStalled"),
        ({'strata_plan_info{gpu="4"}': "1+0x30", 'strata_stalls_total{gpu="3"}': "0+0x28 1 1"}, "StrataStalled"),
        ({SLOTS: "0+0x30"}, "StrataNoSlots"),
        ({CHUNK: "7168+0x30"}, "StrataPromptChunkCut"),
        ({ON_CPU: "0+400x30"}, "StrataLowHitRate"),
        ({ON_CPU: "0+400x30", GENERATED: "0+6x30"}, None),
    ],
)
def test_each_trouble_fires_its_own_alert_for_its_card(installed, tmp_path, changes, alert):
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    firing = {
        "expr": 'count by (alertname, gpu) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}",gpu="3"}}', "value": 1}] if alert else [],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES_FILE)], "tests": [case]}))

    result = promtool("test", "rules", str(tmp_path / "test.yml"))

    assert result.returncode == 0, result.stdout + result.stderr
