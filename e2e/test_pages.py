"""The pages in Chromium."""

import itertools
import json
import time
from datetime import datetime, timedelta
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest
from pages import assert_fits_and_is_text, book, dollars, trip
from playwright.sync_api import expect
from provider import Provider
from support import ROOT, converse, pleat, pleat_json, tool_loop

MARKUP = '<img src=x onerror="document.title=1">'
ZONE = "Asia/Kolkata"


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
    expect(page.locator("#marked")).to_contain_text(f"</script>{MARKUP} é")
    page.locator("#setting").select_option(index=1)
    expect(page.locator("#marked")).to_contain_text("[other lines omitted]")
    assert page.locator("#steps .plot .mark.cut").count() == results[1]["cuts"]
    on_frontier = [result for result in results if result["on_frontier"]]
    assert len(page.locator("#frontier").get_attribute("points").split()) == len(on_frontier) > 0
    assert_fits_and_is_text(page)


def test_the_lab_page_leads_from_a_starved_step_to_what_was_cut_and_back(page, tmp_path):
    request = list(tool_loop("Fix it.", 90, tool="shell"))[-1]
    request["messages"][2]["content"] += "RETRY_LIMIT_MS = 2500\n"
    request["messages"][-2]["tool_calls"][0]["function"]["arguments"] = json.dumps(
        {"command": ["bash", "-lc", "grep -r RETRY_LIMIT_MS"]}
    )
    (tmp_path / "long.json").write_text(json.dumps(request))
    request = list(tool_loop("Too much.", 3))[-1]
    request["messages"].insert(0, {"role": "system", "content": "Mind every rule. " * 2000})
    (tmp_path / "unfit.json").write_text(json.dumps(request))
    flags = ["--strategy", "drop,drop,drop", "--window", "4000,3000", "--html", tmp_path / "lab.html"]
    cuts = pleat_json("compare", tmp_path, *flags)["results"][1]["conversations"][0]["cuts"]

    page.goto((tmp_path / "lab.html").as_uri())
    page.locator("#setting").select_option(index=1)
    expect(page.locator("#cut option")).to_have_count(cuts)
    page.locator("#steps .plot a[href]").nth(20).click()
    expect(page.locator("#cut")).not_to_have_js_property("selectedIndex", 0)
    page.locator("#starved summary").click()
    expect(page.locator("#step-90")).to_contain_text("shell `grep -r RETRY_LIMIT_MS`")
    page.locator("#step-90").get_by_role("link", name="RETRY_LIMIT_MS").click()
    expect(page.locator("#marked .removed mark")).to_be_in_viewport()
    assert page.locator("#cut").evaluate("it => it.selectedIndex") == cuts - 1 > 12

    page.locator("#conversation").select_option(label="unfit (failed)")
    expect(page.locator("#steps")).to_contain_text("The system prompt and the tools, which are never cut")
    expect(page.locator("#marked")).not_to_contain_text("the model got all")
    page.go_back()
    expect(page.locator("#conversation")).to_have_value("long")
    expect(page.locator("#marked mark")).to_have_text("RETRY_LIMIT_MS")
    page.go_back()
    page.reload()
    expect(page.locator("#step-90")).to_be_in_viewport()
    assert page.locator("#setting").evaluate("it => it.selectedIndex") == 1

    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        dots = [dot.bounding_box() for dot in page.locator(".scatter .dot").all()]
        assert len(dots) == 6
        for one, other in itertools.combinations(dots, 2):
            assert max(abs(one["x"] - other["x"]), abs(one["y"] - other["y"])) >= one["width"]
    assert_fits_and_is_text(page)


def test_every_total_on_a_page_is_the_report_s(page, tmp_path):
    # One on each side of every half hour's edge, for 35 days. Each costs whole cents, so nothing is rounded.
    edges = range(int(time.time()) // 1800 * 1800, int(time.time()) - 35 * 86400, -1800)
    moments = [edge + offset for edge in edges for offset in (-0.001, 0)]
    book(tmp_path, (trip(f"t{n}", at, (1 + n % 97) / 100, n) for n, at in enumerate(moments)))
    ten_days_ago = str(datetime.now(ZoneInfo(ZONE)).date() - timedelta(days=10))
    views = [{"range": name} for name in ("24h", "7d", "30d", "1y", "all", "yesterday", "this month", "last month")]
    views += [{"since": ten_days_ago, "until": "yesterday"}, {"range": "30d", "client": "client-2", "model": "model-2"}]

    def report(view, by):
        flags = [f"--{name.replace('range', 'during')}={value}" for name, value in view.items()]
        return pleat_json("report", "--data-dir", tmp_path, "--time-zone", ZONE, "--by", by, *flags)

    with pleat(tmp_path, "http://127.0.0.1:9", "--time-zone", ZONE) as proxy:
        for view in views:
            # An age moves on with the hour, so the page is read again if that has happened meanwhile.
            before, after = None, report(view, "client")
            while before != after:
                page.goto(f"{proxy}/?{urlencode(view | {'all': 'client'})}")
                before, after = after, report(view, "client")
            total = after["total"]
            spend, trips = page.locator(".figure strong").all_inner_texts()[:2]
            assert (dollars(spend), dollars(trips)) == (pytest.approx(total["cost_usd"]), total["round_trips"]), view
            clients = [row.split() for row in page.locator("#client tr:has(td)").all_inner_texts()]
            right = {row["name"]: pytest.approx(row["cost_usd"]) for row in after["rows"]}
            assert {row[0]: dollars(row[-1]) for row in clients} == right, view
            bars = [title.split(": ")[1].split(", ")[0] for title in page.locator(".plot title").all_text_contents()]
            tables = [page.locator(f"#{by} td:last-child").all_inner_texts() for by in ("model", "project", "harness")]
            for amounts in (bars, *tables):
                assert sum(map(dollars, amounts)) == pytest.approx(total["cost_usd"]), view

        # A bar's own page has the bar's sum, also where the range takes only a part of its day.
        for place in (0, 7):
            page.goto(f"{proxy}/?since={ten_days_ago}T17:00")
            bar = page.locator(".plot a").nth(place)
            amount = bar.text_content().split(": ")[1].split(", ")[0]
            bar.click()
            page.wait_for_url(lambda url: not url.endswith("T17:00"))
            assert dollars(page.locator(".figure strong").first.inner_text()) == dollars(amount)


def test_three_clicks_lead_from_a_spike_to_its_round_trip(page, tmp_path):
    then = time.time() - 20 * 86400
    runaway = [
        trip(f"step{n}", then + n / 100, 90 if n == 17 else 0.05, 1) | {"conversation": "loop"} for n in range(40)
    ]
    newer = [trip(f"new{n}", then + 1 + n * 340, 0.01, n) for n in range(5000)]
    book(tmp_path, runaway + newer)
    with pleat(tmp_path, "http://127.0.0.1:9") as proxy:
        page.goto(f"{proxy}/?range=30d")
        max(page.locator(".plot a[href]").all(), key=lambda bar: dollars(bar.text_content().split()[-3][:-1])).click()
        page.wait_for_url("**/?range=2*")
        page.locator("#conversations td a").first.click()
        assert_fits_and_is_text(page)
        page.locator(".costliest td a").first.click()
        expect(page.get_by_text("req_step17")).to_be_visible()
        assert_fits_and_is_text(page)

        page.goto(f"{proxy}/ui/conversations?range=30d")
        page.get_by_role("link", name="Next").click()
        expect(page.get_by_role("heading")).to_have_text("Conversations 51 to 100 of 5,001")
        assert_fits_and_is_text(page)
        page.get_by_role("searchbox").fill("LOOP")
        page.keyboard.press("Enter")
        expect(page.get_by_role("checkbox")).to_have_count(1)
        page.get_by_label("From").fill("7 days")
        page.keyboard.press("Enter")
        expect(page.get_by_text("None here.")).to_be_visible()


def test_an_update_keeps_the_focus_and_a_selection_says_that_it_pauses(page, tmp_path):
    with Provider(4000) as provider, pleat(tmp_path, provider.url) as proxy:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(proxy)
        page.get_by_role("button", name="Copy").first.click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert f"OPENAI_BASE_URL={proxy}/v1" in page.evaluate("navigator.clipboard.readText()")

        trips = page.locator(".figure strong").nth(1)
        converse([proxy], tool_loop("First task.", 1))
        expect(trips).to_have_text("1", timeout=20_000)
        expect(page.get_by_label("From")).to_be_visible()
        page.locator("#model td a").focus()
        converse([proxy], tool_loop("Second task.", 1))
        expect(trips).to_have_text("2", timeout=20_000)
        expect(page.locator("#model td a")).to_be_focused()

        trips.select_text()
        expect(page.get_by_role("status")).to_have_text("paused while text is selected")
        converse([proxy], tool_loop("Third task.", 1))
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.get_by_role("status")).to_have_text("live")
        expect(trips).to_have_text("3", timeout=20_000)
