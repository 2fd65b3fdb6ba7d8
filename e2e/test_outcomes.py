"""Real Inspect runs the example's tasks through pleat, and `pleat outcomes` reads its logs."""

import json
import re
import subprocess

import pytest
from harnesses import in_clean_home, make_project
from pages import assert_fits_and_is_text
from provider import Provider, read
from support import PLEAT, ROOT, TOOLS, pleat_json

INSPECT = TOOLS / "inspect/bin/inspect"
PAGES = 12


def reader(request):
    """Reads each page, and then tells the code if it can still see it."""
    prompt = read(request)
    shown = "\n".join(text for _, _, text in prompt)
    book = int(re.search(r"of book (\d+)", shown)[1])
    page = max((json.loads(text)["page"] for kind, _, text in prompt if kind == "call"), default=0) + 1
    if page <= PAGES:
        return "Reading on.", (f"call_{page}", "read", {"book": book, "page": page})
    code = re.search(r"CODE_\d+", shown)
    return f"It is {code[0]}." if code else "I cannot see it any more.", None


def test_the_counts_are_inspect_s_and_the_cost_is_the_provider_s(tmp_path, page):
    project = make_project(tmp_path, 0, 0)
    (project / "inspect_task.py").write_text((ROOT / "examples/inspect_task.py").read_text())
    data, bills, calls = ["--data-dir", tmp_path / "data"], {}, {}
    for strategy, log_format in [("fold", "eval"), ("drop", "json")]:
        with Provider(100_000, reader) as provider:
            variables = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "dummy"}
            command = [PLEAT, "run", *data, "--budget", "4000", "--strategy", strategy, "--", INSPECT, "eval"]
            command += ["inspect_task.py", "--model", "openai/m", "-M", "responses_api=false"]
            command += ["--log-format", log_format, "--display", "none"]
            subprocess.run([*in_clean_home(project, variables), *command], cwd=project, check=True, timeout=300)
        bills[strategy], calls[strategy] = provider.dollars(), len(provider.bills)

    study = pleat_json("outcomes", project / "logs", *data, "--html", tmp_path / "outcomes.html")
    assert [arm["name"] for arm in study["arms"]] == ["fold", "drop"] and not study["unjoined"] and not study["notes"]
    for arm, log in zip(study["arms"], sorted((project / "logs").iterdir()), strict=True):
        dump = subprocess.check_output([*in_clean_home(project, {}), INSPECT, "log", "dump", "--header-only", log])
        accuracy = json.loads(dump)["results"]["scores"][0]["metrics"]["accuracy"]["value"]
        assert (arm["tasks"], arm["solved"], arm["steps"]) == (20, round(accuracy * 20), calls[arm["name"]])
        assert arm["usd"] == pytest.approx(bills[arm["name"]]) and arm["cuts"] >= 20
        assert arm["usd_per_solved"] == pytest.approx(arm["usd"] / arm["solved"])
    assert 0 < study["arms"][1]["solved"] < study["arms"][0]["solved"], "drop has lost some of the lines"

    page.goto((tmp_path / "outcomes.html").as_uri())
    assert page.locator(".plot .dot").count() == 2 and page.locator("#differences .interval").count() == 3
    assert study["arms"][1]["paired"]["verdict"] in page.inner_text("main")
    assert_fits_and_is_text(page)
