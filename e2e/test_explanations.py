"""The pages in Chromium: they say why, stay up to date, and lead on."""

import contextlib
import json
import re
import subprocess
import time
import urllib.error
from datetime import UTC, datetime, timedelta

import pytest
from pages import assert_fits_and_is_text, book, dollars, trip
from playwright.sync_api import expect
from provider import Provider
from support import PLEAT, converse, fetch, pleat, tool_loop

NOWHERE = "http://127.0.0.1:9"
expect.set_options(timeout=20_000)


class Clock:
    """Moves the clock of a pleat that was started with its `variables`."""

    def __init__(self, folder):
        self.file = folder / "clock"
        self.variables = {"PLEAT_TEST_CLOCK": str(self.file)}
        self.set_ahead(0)

    def set_ahead(self, seconds):
        self.file.with_suffix(".new").write_text(str(int(seconds * 1000)))
        self.file.with_suffix(".new").replace(self.file)


def open_conversation(page, proxy):
    page.goto(proxy)
    page.locator("#conversations td a").first.click()


def numbers(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


def test_a_cache_miss_is_told_with_its_cause_and_its_remedy(page, tmp_path):
    clock = Clock(tmp_path)
    with Provider(100_000) as provider, pleat(tmp_path, provider.url, variables=clock.variables) as proxy:
        *early, after_pause, with_new_tool = tool_loop("Task.", 12)
        converse([proxy], early)
        clock.set_ahead(75 * 60)
        provider.accepted.clear()
        converse([proxy], [after_pause])
        provider.accepted.clear()
        with_new_tool["tools"].append({"type": "function", "function": {"name": "<img>tickets"}})
        converse([proxy], [with_new_tool])

        page.goto(proxy)
        expect(page.locator("#miss")).to_contain_text("Try --keep-warm on.")
        open_conversation(page, proxy)
        expect(page.locator("#missed-1")).to_contain_text("expired during a pause of 75 minutes; try --keep-warm on.")
        assert_fits_and_is_text(page)
        page.locator(".plot .mark.miss").last.click()
        cause = "the tool <img>tickets was added; connect all tool servers before the first message."
        expect(page.locator(".hint")).to_contain_text(cause)
        assert_fits_and_is_text(page)
        expect(page.get_by_role("link", name="Next")).to_have_count(0)
        page.get_by_role("link", name="Previous").click()
        expect(page.locator(".hint")).to_contain_text("75 minutes")
        page.get_by_role("link", name="Next").click()
        expect(page.locator(".hint")).to_contain_text(cause)


def test_a_cut_has_its_true_maker_and_one_size_and_the_history_follows_it(page, tmp_path):
    failing = tmp_path / "pleat.toml"
    failing.write_text('strategy = "mine"\n[strategies]\nmine = "exec:false"\n')
    with Provider(8000) as provider, pleat(tmp_path, provider.url, "--config", failing) as proxy:
        requests = tool_loop("Task.", 40)
        converse([proxy], [next(requests)])
        open_conversation(page, proxy)
        expect(page.locator("#history")).to_contain_text("The model got all of it.")
        while "pleat_cuts_total" not in fetch(f"{proxy}/metrics"):
            converse([proxy], [next(requests)])

        expect(page.locator("#change-1")).to_be_visible()
        expect(page.get_by_role("link", name="See the cut")).to_be_visible()
        sentence = page.locator("p.hint", has_text="The latest cut").inner_text()
        assert "cut by truncate" in sentence and "It replaced mine, which failed" in sentence
        sizes = numbers(sentence)[1:3]
        assert numbers(page.get_by_text("The harness sent").inner_text().split("The harness sent")[1])[:2] == sizes
        page.locator(".plot .mark.cut").click()
        assert numbers(page.locator(".figure strong").nth(1).inner_text()) == sizes[1:]
        assert numbers(page.locator("dd", has_text="tokens").inner_text()) == sizes[:1]


def test_long_removed_text_can_be_read_to_its_end(page, tmp_path):
    request = list(tool_loop("Task.", 3))[-1]
    request["messages"][2]["content"] = "A line of the log.\n" * 9000 + "The very end."
    with Provider(8000) as provider, pleat(tmp_path, provider.url, "--strategy", "drop") as proxy:
        converse([proxy], [request])
        open_conversation(page, proxy)
        page.locator("#change-1 > details > summary").click()
        page.locator("#change-1 details details > summary").first.click()
        expect(page.locator("#change-1").get_by_text("The very end.")).to_be_visible()


def test_unpriced_traffic_shows_in_its_row_and_its_note_goes_with_its_cause(page, tmp_path):
    with Provider(8000) as provider, pleat(tmp_path, provider.url) as proxy:
        converse([proxy], [*tool_loop("One.", 1), *tool_loop("Two.", 2, model="acme-7")])
        page.goto(proxy)
        expect(page.locator("#client td").last).to_contain_text("and 2 unpriced")
        note = page.get_by_text("no price for acme-7")
        expect(note).to_be_visible()
        prices = {"acme-7": {"mode": "chat", "input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6}}
        (tmp_path / "prices.json").write_text(json.dumps(prices))
        subprocess.run([PLEAT, "models", "update", tmp_path / "prices.json", "--data-dir", tmp_path], check=True)
        expect(note).to_have_count(0)


def test_the_dates_follow_midnight_and_a_day_can_be_typed_as_the_chart_prints_it(page, tmp_path):
    clock, now = Clock(tmp_path), datetime.now(UTC)
    book(tmp_path, (trip(f"t{day}", now.timestamp() - day * 86400, 1 + day, 0) for day in range(20)))
    with pleat(tmp_path, NOWHERE, variables=clock.variables) as proxy:
        page.goto(f"{proxy}/?range=30d")
        labels = page.locator(".axis span").all_inner_texts()
        assert len(labels) >= 5
        assert_fits_and_is_text(page)
        page.get_by_label("From").fill(labels[-1])
        page.keyboard.press("Enter")
        expect(page.locator("#period")).to_contain_text(f"{labels[-1]}, 00:00 to now")
        for name in ("this month", "this week", "today"):
            page.get_by_role("link", name=name).click()
            expect(page.locator("nav [aria-current]")).to_have_text(name)

        clock.set_ahead(86400)
        expect(page.locator("#period")).to_contain_text(re.compile(f"^{now + timedelta(days=1):%b %-d}, 00:00"))
        expect(page.locator(".figure strong").nth(1)).to_have_text("0")


def test_a_search_keeps_the_order_and_ignores_case_in_any_script(page, tmp_path):
    now = time.time()
    spends = [("large", "ÉCOLE", 1), ("large", "other", 50), ("small", "École", 2), ("unlike", "icole", 9)]
    trips = (
        trip(f"t{number}", now - 60, amount, 0) | {"conversation": name, "project": project}
        for number, (name, project, amount) in enumerate(spends)
    )
    book(tmp_path, trips)
    with pleat(tmp_path, NOWHERE) as proxy:
        page.goto(f"{proxy}/ui/conversations?sort=spend")
        page.get_by_role("searchbox").fill("éCole")
        page.keyboard.press("Enter")
        expect(page.get_by_role("checkbox")).to_have_count(2)
        assert [dollars(text) for text in page.locator("td:last-child").all_inner_texts()] == [51, 2]


def test_failures_and_conversations_side_by_side_lead_on(page, tmp_path):
    now, failure = time.time(), {"status": 529, "outcome": "error"}
    trips = [trip(f"t{n}", now - 60 + n, 1, 0) | {"conversation": "ab"[n // 4]} for n in range(8)]
    book(tmp_path, [it | failure if it["id"] in ("t1", "t2") else it for it in trips])
    with pleat(tmp_path, NOWHERE) as proxy:
        page.goto(proxy)
        page.get_by_role("link", name="2 failed").click()
        page.get_by_role("link", name="2", exact=True).click()
        expect(page.locator("#failed-1:target")).to_contain_text("Error, with status 529")
        page.locator("#failed-1 td a").last.click()
        expect(page.get_by_text("req_t2")).to_be_visible()
        page.goto(f"{proxy}/ui/conversation?id=a&id=b")
        page.locator("h1 a").last.click()
        expect(page.locator("h1 code")).to_have_text(["b"])


def test_no_link_of_a_tool_s_view_leads_to_an_error(page, tmp_path):
    with Provider(8000) as provider, pleat(tmp_path, provider.url) as proxy:
        converse([proxy], tool_loop("Task.", 2))
        page.goto(proxy)
        waiting, seen = [page.locator("#tool td a").evaluate("link => link.href")], set()
        while waiting:
            seen.add(address := waiting.pop())
            if "csv=" in address:
                assert page.request.get(address).ok, address
                continue
            assert page.goto(address).ok, address
            links = page.locator("main a[href]").evaluate_all(
                "links => links.map((link) => new URL(link.getAttribute('href'), location).href)"
            )
            waiting += set(links) - seen
        assert len(seen) >= 3


def test_the_split_of_the_bill_adds_up_on_each_page(page, tmp_path):
    with Provider(1_000_000) as provider, pleat(tmp_path, provider.url) as proxy:
        converse([proxy], tool_loop("Task.", 12))
        for show in (lambda: page.goto(proxy), lambda: open_conversation(page, proxy)):
            show()
            expect(page.locator(".split li")).to_have_count(5)
            parts = map(dollars, page.locator(".split b").all_inner_texts())
            assert sum(parts) == pytest.approx(provider.dollars(), abs=0.0003)
            assert_fits_and_is_text(page)


def test_refusals_show_on_the_welcome_and_a_blocked_session_on_top(page, tmp_path):
    with Provider(8000) as provider, pleat(tmp_path, provider.url, "--session-usd", "0.002") as proxy:
        page.goto(proxy)
        with contextlib.suppress(urllib.error.HTTPError):
            fetch(f"{proxy}/wrong/path", {})
        expect(page.locator("#alerts")).to_contain_text("there is no such route")
        expect(page.get_by_text("No round-trips yet")).to_be_visible()
        assert_fits_and_is_text(page)
        with pytest.raises(urllib.error.HTTPError, match="402"):
            converse([proxy], tool_loop("Task.", 5))
        expect(page.locator("main > :first-child")).to_contain_text("is blocked")
        assert_fits_and_is_text(page)
        page.locator("#alerts a").click()
        expect(page.get_by_role("checkbox")).to_have_count(1)
