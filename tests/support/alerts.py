"""Checks the shipped alert rules and the metrics format with promtool."""

import json
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support.targets import ROOT

ALERT_RULES_PATH = ROOT / "deploy/alerts.yml"


def parse_samples(scrape):
    """Return the value of each series in `scrape`, keyed in Prometheus notation."""
    samples = {}
    for family in text_string_to_metric_families(scrape):
        for sample in family.samples:
            labels = ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in sample.labels.items())
            samples[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
    return samples


def assert_alerts_firing(promtool, output_directory, series, minutes, expected, now_s=0):
    """Assert that exactly the `expected` alerts fire once `series` have been constant for `minutes`.

    Each alert is a name and its labels, without the severity. promtool's clock starts at 0, so `now_s` is
    subtracted from timestamps.
    """
    inputs = [
        {"series": name, "values": f"{value - now_s * ('timestamp_seconds' in name):f}+0x{minutes}"}
        for name, value in series.items()
    ]
    firing = []
    for name, labels in expected:
        pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in {"alertname": name, **labels}.items())
        firing.append({"labels": f"{{{pairs}}}", "value": 1})
    query = 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": f"{minutes}m", "exp_samples": firing}
    test = {
        "rule_files": [str(ALERT_RULES_PATH)],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}],
    }
    path = output_directory / "alerts.test.yml"
    path.write_text(json.dumps(test))  # JSON is YAML
    result = subprocess.run([promtool, "test", "rules", str(path)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_valid_metrics(promtool, scrape):
    result = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
