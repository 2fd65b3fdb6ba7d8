"""Sixty people in six teams, on three replicas over PostgreSQL and TLS; and their pages in Chromium."""

import collections
import contextlib
import csv
import itertools
import json
import re
import ssl
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pages import assert_fits_and_is_text
from playwright.sync_api import expect
from postgres import Postgres
from provider import Provider
from support import PLEAT, eventually, fetch, free_port, pleat, pleat_json, running, tool_loop

TEAM_LIMITS = {"t0": 0.10, "t1": 0.15, "t2": 0.20, "t3": 1000, "t4": 1000, "t5": 1000}
# Those of the team t3 each have this.
MEMBER_LIMIT = 0.02
# It is about noon there, so that no limit resets during a test.
ZONE = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"


class BillingProvider(Provider):
    """Keeps each call's cost under the name that its task begins with."""

    def __init__(self):
        super().__init__(4000)
        self.lock, self.costs = threading.Lock(), collections.defaultdict(list)

    def answer(self, request, write):
        time.sleep(0.05)
        with self.lock:
            reply = super().answer(request, write)
            self.costs[request["messages"][0]["content"].split()[0]].append(self.bills[-1].dollars())
            return reply

    def costs_of(self, owner):
        return [cost for name, costs in self.costs.items() if owner in (name, name.split("-")[0]) for cost in costs]


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        figures = json.loads(self.rfile.read(int(self.headers["content-length"])))["pleat"]
        self.server.events.append((figures["client"] or figures["team"], figures["event"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def webhook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.events = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def keys(folder, *words):
    command = [PLEAT, "keys", *words, "--config", folder / "pleat.toml", "--data-dir", folder]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def call(origin, key, request, trust=None):
    """The status, and the text of the reply."""
    headers = {"authorization": f"Bearer {key}"}
    posted = urllib.request.Request(f"{origin}/v1/chat/completions", json.dumps(request).encode(), headers)
    try:
        with urllib.request.urlopen(posted, context=trust, timeout=120) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


class Member:
    def __init__(self, name, key):
        self.name, self.key, self.replies, self.is_done = name, key, [], False
        self.calling = threading.Lock()

    def work(self, replicas, trust):
        tasks = (tool_loop(f"{self.name} has task {number}.", 4) for number in itertools.count())
        for origin, request in zip(itertools.cycle(replicas), itertools.chain.from_iterable(tasks)):
            with self.calling:
                if self.is_done:
                    return
                self.replies.append(call(origin, self.key, request | {"stream": True}, trust))
            time.sleep(0.5)

    def change(self, **fields):
        """Between two of its calls. Returns the key that it had."""
        with self.calling:
            old = self.key
            vars(self).update(fields)
            return old


@pytest.fixture
def database(monkeypatch):
    with Postgres() as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        yield server


def test_sixty_people_work_while_their_keys_come_and_go(database, tmp_path):
    trust = ssl.create_default_context(cafile=database.certificate)
    with BillingProvider() as provider, webhook() as hook, contextlib.ExitStack() as stack:
        (tmp_path / "provider-key").write_text("dummy")
        (tmp_path / "pleat.toml").write_text(
            f"database = '{database.url}?sslmode=verify-full&sslrootcert={database.certificate}'\n"
            f"tls_cert = '{database.certificate}'\ntls_key = '{database.certificate.with_suffix('.key')}'\n"
            f"notify = 'http://127.0.0.1:{hook.server_port}'\ntime_zone = '{ZONE}'\n"
            f"[upstreams.main]\nurl = '{provider.url}'\nkey_file = 'provider-key'\n"
            + "".join(
                f"[teams.{team}]\ndaily_usd = {limit}\neach_daily_usd = {MEMBER_LIMIT if team == 't3' else 1000}\n"
                for team, limit in TEAM_LIMITS.items()
            )
        )
        replicas = [f"https://localhost:{free_port()}" for _ in range(3)]
        for number, origin in enumerate(replicas):
            own = ["--listen", origin.removeprefix("https://"), "--data-dir", tmp_path / str(number)]
            serve = [PLEAT, "serve", "--config", tmp_path / "pleat.toml", *own]
            stack.enter_context(running(serve, f"{origin}/healthz", tmp_path / f"{number}.log"))

        members, work, revoked = [], [], []
        with ThreadPoolExecutor(60) as pool:
            try:
                # Each starts at once, while the others are at work.
                for number, team in itertools.product(range(10), TEAM_LIMITS):
                    name = f"{team}-{number}"
                    members.append(Member(name, keys(tmp_path, "add", name, "--team", team)))
                    work.append(pool.submit(members[-1].work, replicas, trust))
                for member in members[:12]:
                    revoked.append(member.change(key=keys(tmp_path, "add", member.name)))
                    keys(tmp_path, "revoke", member.name, "--older")
                for member in (member for member in members[-6:] if member.name[:2] in ("t4", "t5")):
                    revoked.append(member.change(is_done=True))
                    keys(tmp_path, "revoke", member.name)
                time.sleep(5)
                request = next(tool_loop("nobody", 1))
                assert {call(origin, key, request, trust)[0] for origin in replicas for key in revoked} == {401}
                limited = [member for member in members if member.name[:2] <= "t3"]
                eventually("all limits", lambda: all(it.replies and it.replies[-1][0] == 402 for it in limited), 240)
            finally:
                for member in members:
                    member.is_done = True
        assert [done.result() for done in work] == [None] * 60

        limits = {team: TEAM_LIMITS[team] for team in ("t0", "t1", "t2")} | {f"t3-{n}": MEMBER_LIMIT for n in range(10)}
        for member in members:
            owner = member.name if member.name in limits else member.name[:2]
            served = [text for status, text in member.replies if status == 200]
            assert all(text.endswith("data: [DONE]\n\n") for text in served)
            assert len(served) == len(provider.costs_of(member.name))
            refusals = [reply for reply in member.replies if reply[0] != 200]
            assert all(status == 402 and f"'{owner}' is used up" in text for status, text in refusals), refusals[0]
            assert bool(refusals) == (owner in limits)
        for owner, limit in limits.items():
            costs = provider.costs_of(owner)
            assert limit <= sum(costs) + 1e-9 < limit + max(costs), owner

        def by_team():
            flags = ["--by", "team", "--config", tmp_path / "pleat.toml", "--data-dir", tmp_path]
            return {row["team"]: row["cost_usd"] for row in pleat_json("report", *flags)["rows"]}

        bill = {team: sum(provider.costs_of(team)) for team in TEAM_LIMITS}
        eventually(f"the ledger has the bill, {bill}", lambda: by_team() == pytest.approx(bill, abs=1e-8))
        warnings = sorted(itertools.product(limits, ("near_limit", "refused")))
        eventually("all warnings", lambda: len(hook.events) >= len(warnings))
        # By then, each replica has looked at every balance again.
        time.sleep(11)
        assert sorted(hook.events) == warnings
        assert all("pleat_store_faults_total 0" in fetch(f"{origin}/metrics") for origin in replicas)
        print(f"{len(provider.bills)} calls for ${sum(bill.values()):.2f}")


def test_a_member_and_the_operator_each_see_their_part(page, tmp_path):
    (tmp_path / "pleat.toml").write_text(
        f"time_zone = '{ZONE}'\n[teams.web]\ndaily_usd = 1\neach_daily_usd = 0.02\n[teams.data]"
    )
    ann, bo = keys(tmp_path, "add", "ann", "--team", "web"), keys(tmp_path, "add", "bo", "--team", "data")

    def download(section):
        with page.expect_download() as downloaded:
            page.locator(section).get_by_role("link", name="CSV", exact=True).click()
        return list(csv.DictReader(downloaded.value.path().read_text().splitlines()))

    with BillingProvider() as provider, pleat(tmp_path, provider.url, "--config", tmp_path / "pleat.toml") as proxy:
        assert call(proxy, bo, next(tool_loop("bo", 1)))[0] == 200
        assert page.request.post(f"{proxy}/me", form={"token": ann}).ok
        page.goto(f"{proxy}/me")
        expect(page.get_by_role("heading", level=1)).to_have_text("ann team web")
        assert {call(proxy, ann, request)[0] for request in tool_loop("ann", 30)} == {200, 402}
        expect(page.get_by_text("Your daily limit")).to_contain_text("is used up", timeout=20_000)
        assert_fits_and_is_text(page)
        page.locator("#conversations td a").click()
        expect(page.get_by_role("link", name="Each round-trip as CSV")).to_be_visible()
        (row,) = download("#conversations")
        assert (row["client"], float(row["cost_usd"])) == ("ann", pytest.approx(sum(provider.costs_of("ann"))))
        assert not re.search(r"\bbo\b", page.locator("body").inner_text())

        page.goto(proxy)
        assert [row["team"] for row in download("#team")] == ["web", "data"]
        page.locator("#team").get_by_role("link", name="data").click()
        expect(page.locator("#client td a")).to_have_text(["bo"])
        expect(page.locator("#alerts")).to_have_count(0)
        assert_fits_and_is_text(page)
