"""Three replicas on one real PostgreSQL."""

import contextlib
import itertools
import json
import os
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from postgres import Postgres
from provider import Provider, read
from support import PLEAT, ROOT, converse, eventually, fetch, pleat, pleat_json, tool_loop


@pytest.fixture
def database():
    with Postgres() as server:
        yield server


@contextlib.contextmanager
def fleet(folder, provider, database, *flags, own_flags=((), (), ())):
    """The replicas start together, so they also migrate the schema at the same moment."""
    url = f"{database.url}?sslmode=verify-full&sslrootcert={database.certificate}"
    replicas = [pleat(folder / str(n), provider.url, "--database", url, *flags, *own_flags[n]) for n in range(3)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        yield list(pool.map(stack.enter_context, replicas))


def total(database, folder):
    return pleat_json("report", "--database", database.url, "--data-dir", folder / "reader")["total"]


def breaks(provider):
    return sum(read(b)[: len(read(a))] != read(a) for a, b in itertools.pairwise(provider.accepted))


def test_replicas_act_as_one_proxy(database, tmp_path):
    with Provider(4000) as alone, pleat(tmp_path / "alone", alone.url) as proxy:
        converse([proxy], tool_loop("A task.", 40))
    with Provider(4000) as provider, fleet(tmp_path, provider, database) as replicas:
        converse(replicas, tool_loop("A task.", 40))
        eventually("all records", lambda: total(database, tmp_path)["round_trips"] == 40)
        assert "Latest conversations" in fetch(replicas[0])
        assert all("pleat_store_faults_total 0" in fetch(f"{replica}/metrics") for replica in replicas)
    assert breaks(provider) == total(database, tmp_path)["cuts"] >= 4
    assert abs(breaks(provider) - breaks(alone)) <= 1


def test_of_replicas_that_cut_at_once_one_plan_wins(database, tmp_path):
    # Each takes a while over a plan of its own, so all three have planned before the first is stored.
    def strategy(number):
        plan = json.dumps({"version": 2, "drop": list(range(19)), "note": [f"Plan {number}."]})
        (tmp_path / f"{number}.sh").write_text(f"touch {tmp_path}/ran{number}; sleep 2; echo '{plan}'")
        return "--strategy", f"exec:sh {tmp_path}/{number}.sh"

    request = list(tool_loop("A task.", 20))[-1]
    with (
        Provider(4000) as provider,
        fleet(tmp_path, provider, database, own_flags=[strategy(n) for n in range(3)]) as replicas,
    ):
        list(ThreadPoolExecutor(3).map(lambda replica: converse([replica], [request]), replicas))
    assert len(list(tmp_path.glob("ran*"))) == 3
    assert "Plan " in json.dumps(provider.accepted[0])
    assert provider.accepted == [provider.accepted[0]] * 3


def test_an_outage_fails_no_request_and_loses_no_dollar(database, tmp_path):
    with Provider(4000) as provider, fleet(tmp_path, provider, database, "--session-usd", "100") as replicas:
        requests = tool_loop("A task.", 60)
        converse(replicas, itertools.islice(requests, 20))
        database.stop()
        converse(replicas, itertools.islice(requests, 20))
        database.start()
        converse(replicas, requests)
        eventually("all records", lambda: total(database, tmp_path)["round_trips"] == 60)
    assert total(database, tmp_path)["cost_usd"] == pytest.approx(provider.dollars(), abs=1e-9)
    assert not provider.refused


def test_a_slow_database_holds_traffic_only_briefly_and_budgets_can_refuse(database, tmp_path):
    strict = ((), (), ("--session-usd", "100", "--store-outage", "refuse"))
    with Provider(4000) as provider, fleet(tmp_path, provider, database, own_flags=strict) as replicas:
        lock = subprocess.Popen(["psql", database.url], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
        print("BEGIN; LOCK cuts, tips, facts, trips, accounts;", file=lock.stdin, flush=True)
        eventually(
            "the lock", lambda: database.sql("SELECT count(*) FROM pg_locks WHERE mode = 'AccessExclusiveLock'") >= "5"
        )
        converse(replicas[:2], tool_loop("A task.", 20))
        with pytest.raises(urllib.error.HTTPError, match="503"):
            converse(replicas[2:], tool_loop("Another task.", 1))
        lock.communicate("COMMIT;")
        eventually("all records", lambda: total(database, tmp_path)["round_trips"] == 20)


def test_replicas_share_a_budget_and_a_dead_one_s_reservation_expires(database, tmp_path):
    (tmp_path / "pleat.toml").write_text("[clients.ci]\nkey = 'dummy-client-key'\ndaily_usd = 0.03")
    with (
        Provider(4000) as provider,
        fleet(tmp_path, provider, database, "--config", tmp_path / "pleat.toml") as replicas,
    ):
        today = "to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD')"
        soon = "extract(epoch FROM now()) * 1000 + 2000"
        database.sql(f"INSERT INTO reservations VALUES ('dead', 'ci daily ' || {today}, 1000000000, {soon}, 'dead')")

        def attempt(number):
            try:
                return converse([replicas[number % 3]], tool_loop(f"Task {number:03}.", 1)) or 200
            except urllib.error.HTTPError as error:
                return error.code

        statuses = list(ThreadPoolExecutor(60).map(attempt, range(120)))
    assert set(statuses) == {200, 402}
    assert 0.03 <= provider.dollars() <= 0.03 + 3 * provider.dollars() / len(provider.bills)


def test_a_wrong_certificate_and_a_newer_schema_are_refused(database, tmp_path):
    def report(url):
        return subprocess.run(
            [PLEAT, "report", "--database", url, "--data-dir", tmp_path], capture_output=True, text=True
        )

    other = database.make_certificate("other")
    assert "certificate" in report(f"{database.url}?sslmode=verify-full&sslrootcert={other}").stderr
    assert report(f"{database.url}?sslmode=require").returncode == 0
    database.sql("INSERT INTO schema_version VALUES (99)")
    serve = [
        PLEAT,
        "serve",
        "--upstream",
        "ollama",
        "--listen",
        "0",
        "--database",
        database.url,
        "--data-dir",
        tmp_path,
    ]
    refusal = subprocess.run(serve, capture_output=True, text=True, timeout=60).stderr
    assert f"localhost:{database.port}/postgres has schema version 99" in refusal


def test_only_a_server_migrates_the_store_while_an_older_one_runs(database, tmp_path):
    subprocess.run(["psql", "-q", database.url, "-f", ROOT / "tests/fixtures/store-4.sql"], check=True)
    # This is how PostgreSQL sees a replica of the last release.
    replica = subprocess.Popen(["psql", f"{database.url}?application_name=pleat"], stdin=subprocess.PIPE)
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pleat'"
    eventually("its session", lambda: database.sql(sessions) == "1")
    for words in (["report"], ["keys", "list"], ["keys", "add", "ann"], ["models", "forget", "m"]):
        command = [PLEAT, *words, "--database", database.url, "--data-dir", tmp_path]
        assert "An older pleat is running on it" in subprocess.run(command, capture_output=True, text=True).stderr
    assert database.sql("SELECT max(version) FROM schema_version") == "4"
    with pleat(tmp_path, "ollama", "--database", database.url):
        assert total(database, tmp_path)["round_trips"] == 3
    replica.communicate()


def test_the_tests_of_what_is_stored_pass_on_postgres_too(database):
    suites = [
        "books::",
        "caching::",
        "chaos::",
        "durability::a_call",
        "denials::",
        "plans::",
        "hops::",
        "keys::",
        "limits::",
        "me::",
        "metering::",
        "objects::",
        "pages::",
        "prices::past",
        "reasoning::",
        "reload::a_budget",
        "reports::",
        "recovery::every",
        "runs::",
        "spend::",
        "summaries::a_summary_is",
        "faults::sigkill",
        "teams::",
        "upgrades::",
        "warnings::",
    ]
    # This one looks into the data folder's own store.
    skipped = ["--skip", "reaches_disk"]
    command = ["cargo", "test", "--workspace", "--test", "proxy", "--", *suites, *skipped]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PLEAT_TEST_POSTGRES": database.url}, check=True)
