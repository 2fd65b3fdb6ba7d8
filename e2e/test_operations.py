"""The dashboards against Prometheus, the SDKs, and a full disk."""

import json
import os
import re
import subprocess

import anthropic
import openai
import pytest
from provider import Provider
from support import PLEAT, ROOT, converse, eventually, fetch, free_port, pleat, running, tool_loop


def test_every_dashboard_query_returns_data(tmp_path):
    (tmp_path / "pleat.toml").write_text(
        "[teams.build]\ndaily_usd = 200\n[clients.ci]\nteam = 'build'\nkey = 'dummy-client-key'\ndaily_usd = 100\n"
        "[clients.free]\nkey = 'without-a-limit'"
    )
    port, rules = free_port(), ROOT / "dashboards/prometheus/alerts.yml"
    with Provider(4000) as provider, pleat(tmp_path, provider.url, "--config", tmp_path / "pleat.toml") as proxy:
        scrape = {"job_name": "pleat", "static_configs": [{"targets": [proxy.removeprefix("http://")]}]}
        config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(rules)], "scrape_configs": [scrape]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]
        server = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
        boards = [json.loads(path.read_text()) for path in (ROOT / "dashboards/grafana").iterdir()]
        waiting = {target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]}
        assert len(waiting) > 20

        hello, free = {"role": "user", "content": "Hello"}, {"x-api-key": "without-a-limit"}

        def has_data(expression):
            expression = re.sub(r"\$__\w+", "1m", re.sub(r"\$(team|client|model)", ".*", expression))
            printed = subprocess.check_output(["promtool", "query", "instant", f"http://127.0.0.1:{port}", expression])
            return b"=>" in printed and b"NaN" not in printed

        def all_have_data():
            converse([proxy], (request | {"stream": True} for request in tool_loop(os.urandom(8).hex(), 14)))
            # One that is bypassed, and one that is only unpriced.
            fetch(f"{proxy}/v1/chat/completions", {"model": "unpriced", "input": [hello]}, free)
            fetch(f"{proxy}/v1/chat/completions", {"model": "unpriced", "messages": [hello]}, free)
            waiting.difference_update(set(filter(has_data, waiting)))
            return not waiting

        with running(server, f"http://127.0.0.1:{port}/-/ready", tmp_path / "prometheus.log"):
            eventually(waiting, all_have_data)
        subprocess.run(["promtool", "check", "metrics"], input=fetch(f"{proxy}/metrics"), text=True, check=True)
    subprocess.run(["promtool", "test", "rules", rules.with_suffix(".test.yml")], check=True)


def test_the_sdks_work_and_do_not_retry_a_budget_refusal(tmp_path):
    question = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
    turns = [*question["messages"], {"role": "assistant", "content": "ok"}, {"role": "user", "content": "Go on"}]
    follow_up = question | {"messages": turns}
    with Provider(4000) as provider, pleat(tmp_path, provider.url, "--session-usd", "0.0001") as proxy:
        claude = anthropic.Anthropic(base_url=proxy, api_key="dummy")
        with claude.messages.stream(**question) as stream:
            assert stream.get_final_text() == "ok"
        with pytest.raises(anthropic.APIStatusError, match="session limit"):
            claude.messages.create(**follow_up)
        chat = openai.OpenAI(base_url=f"{proxy}/v1", api_key="dummy").chat.completions
        assert chat.create(**question).choices[0].message.content == "ok"
        with pytest.raises(openai.APIStatusError, match="session limit"):
            chat.create(**follow_up)
        assert 'pleat_rejections_total{reason="budget_exceeded"} 2\n' in fetch(f"{proxy}/metrics")


def test_a_full_disk_loses_no_record(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    # In a mount namespace of its own, the proxy gets a disk that is full from the start.
    script = f'mount -t tmpfs -o size=2m none {disk} && {{ cat /dev/zero > {disk}/filler; exec "$@"; }}'
    address = f"127.0.0.1:{free_port()}"
    with Provider(4000) as provider:
        serve = [PLEAT, "serve", "--listen", address, "--upstream", provider.url, "--data-dir", disk / "data"]
        with running(
            ["unshare", "-m", "sh", "-c", script, "sh", *serve], f"http://{address}/healthz", tmp_path / "log"
        ) as process:
            converse([f"http://{address}"], tool_loop("A task.", 20))
            assert "pleat_store_failing 1" in fetch(f"http://{address}/metrics")
            inside = ["nsenter", f"--mount=/proc/{process.pid}/ns/mnt"]
            subprocess.run([*inside, "rm", disk / "filler"], check=True)
            report = [*inside, PLEAT, "report", "--json", "--data-dir", disk / "data"]
            eventually("all records", lambda: json.loads(subprocess.check_output(report))["total"]["round_trips"] == 20)
    assert not provider.refused
