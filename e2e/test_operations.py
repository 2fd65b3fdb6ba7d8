"""The pages in Chromium, the dashboards against Prometheus, the Anthropic SDK, and the example strategy."""

import json
import os
import re
import shutil
import subprocess

import anthropic
import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from provider import Provider
from support import PLEAT, ROOT, converse, eventually, fetch, free_port, pleat, pleat_json, running, tool_loop

MARKUP = '<img src=x onerror="document.title=1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.extend([message.text] * (message.type == "error")))
        yield page
        assert not faults


def assert_fits_and_is_text(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 1200, "height": 800})


def test_the_pages_update_live_and_markup_stays_text(page, tmp_path):
    with Provider(4000) as provider, pleat(tmp_path, provider.url, "--window", "4000") as proxy:
        page.goto(proxy)
        expect(page.get_by_text(f"OPENAI_BASE_URL={proxy}/v1")).to_be_visible()
        converse([proxy], tool_loop("First task.", 20))
        converse([proxy], tool_loop("Second task.", 6, model=MARKUP, tool=MARKUP))
        expect(page.get_by_role("checkbox")).to_have_count(2, timeout=20_000)
        assert page.get_by_role("cell", name=MARKUP).count() == 3
        assert_fits_and_is_text(page)

        for box in page.get_by_role("checkbox").all():
            box.check()
        page.get_by_role("button", name="Compare two").click()
        expect(page.locator("article")).to_have_count(2)
        assert (
            page.locator(".plot .mark.cut").count() == pleat_json("report", "--data-dir", tmp_path)["total"]["cuts"] > 0
        )
        expect(page.get_by_text(MARKUP)).to_be_visible()
        assert_fits_and_is_text(page)
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


def test_a_cut_can_be_read_on_its_page(page, tmp_path):
    with Provider(4000) as provider, pleat(tmp_path, provider.url, "--strategy", "truncate") as proxy:
        converse([proxy], tool_loop(f"{MARKUP} é", 20))
        page.goto(proxy)
        page.locator("a[href$='#change-1']").click()
        expect(page.locator("#change-1")).to_be_in_viewport()
        expect(page.locator("#history")).to_contain_text(f"{MARKUP} é")
        removed = page.locator("#change-1 details.removed").first
        expect(removed.locator("pre").last).to_be_hidden()
        removed.locator("summary").first.click()
        expect(removed.get_by_text("def handler_0_15(")).to_be_visible()
        page.locator("#change-1").get_by_role("link", name="next").click()
        expect(page.locator("#change-2:target")).to_be_in_viewport()
        assert_fits_and_is_text(page)


def test_the_lab_page_shows_a_cut_of_the_python_example(page, tmp_path):
    (tmp_path / "task.json").write_text(json.dumps(list(tool_loop(f"</script>{MARKUP} é", 30))[-1]))
    example = f"exec:python3 {ROOT / 'examples/keep_errors.py'}"
    flags = ["--strategy", "fold", "--strategy", example, "--window", "4000", "--html", tmp_path / "lab.html"]
    results = pleat_json("compare", tmp_path / "task.json", *flags)["results"]
    assert [(result["cuts"] > 0, result["fallbacks"], result["failed"]) for result in results] == [(True, 0, 0)] * 2

    page.goto((tmp_path / "lab.html").as_uri())
    expect(page.locator("#after")).to_contain_text(f"</script>{MARKUP} é")
    page.locator("#setting").select_option(index=1)
    expect(page.locator("#after mark").first).to_have_text("[other lines omitted]")
    assert page.locator("#before mark").count() == 0
    assert page.locator("#prompts .mark.cut").count() == results[1]["cuts"]
    assert_fits_and_is_text(page)


def test_every_dashboard_query_returns_data(tmp_path):
    (tmp_path / "pleat.toml").write_text("[clients.ci]\nkey = 'dummy'\ndaily_usd = 100\n[clients.free]\nkey = 'free'")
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

        hello = {"role": "user", "content": "Hello"}

        def has_data(expression):
            expression = re.sub(r"\$__\w+", "1m", re.sub(r"\$(client|model)", ".*", expression))
            printed = subprocess.check_output(["promtool", "query", "instant", f"http://127.0.0.1:{port}", expression])
            return b"=>" in printed and b"NaN" not in printed

        def all_have_data():
            converse([proxy], (request | {"stream": True} for request in tool_loop(os.urandom(8).hex(), 14)))
            # One that is bypassed, and one that is only unpriced.
            fetch(f"{proxy}/v1/chat/completions", {"model": "unpriced", "input": [hello]}, {"x-api-key": "free"})
            fetch(f"{proxy}/v1/chat/completions", {"model": "unpriced", "messages": [hello]}, {"x-api-key": "free"})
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
