//! A subscription is no bill.

use crate::support::*;

const LOGIN: (&str, &str) = ("authorization", "Bearer sk-ant-oat01-dummy");

/// It sends back the request's header `x-reply` as a header of its own.
fn echoing() -> Provider {
    Provider::new(Some(1_000_000), |request, wire| {
        let headers: String =
            request.header("x-reply").iter().flat_map(|it| it.split(',')).map(|it| it.to_owned() + "\r\n").collect();
        wire.reply(200, &headers, completion("ok", &json!({"prompt_tokens": 100_000})).to_string());
    })
}

fn billing_of(pleat: &Pleat, headers: &[(&str, &str)]) -> Value {
    pleat.call(Api::Chat.target(), headers, Agent::new(Api::Chat).request().to_string());
    pleat.trips().pop().unwrap()["billing"].take()
}

#[test]
fn each_round_trip_knows_how_it_is_billed() {
    let provider = echoing();
    let pleat = Pleat::new(&provider, &[]);
    let extra_usage =
        "anthropic-ratelimit-unified-status: rejected,anthropic-ratelimit-unified-overage-status: allowed";
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[LOGIN], "plan"),
        (&[LOGIN, ("x-reply", extra_usage)], "api"),
        (&[("authorization", "Bearer eyJ.of.chatgpt"), ("chatgpt-account-id", "1")], "plan"),
        (&[("authorization", "Bearer eyJ.of.azure")], "api"),
        (&[("x-api-key", "sk-ant-api03-dummy")], "api"),
        (&[("x-reply", "x-codex-primary-used-percent: 12")], "plan"),
    ];
    for (headers, billing) in cases {
        assert_eq!(billing_of(&pleat, headers), billing, "{headers:?}");
    }
    let report = pleat.report(&["--by", "billing"]);
    assert_eq!([&report["total"]["plan_round_trips"], &report["rows"][0]["round_trips"]], [3, 3]);
    assert_dollars(pleat.metric("pleat_plan_cost_usd_total", &[]), 0.9);
    assert_has(
        &pleat.home.run(&["report"]).out,
        &["A plan covers 3 round-trips. Their cost of $0.90 is at API prices"],
    );
    assert_has(&pleat.call("GET /", &[], "").text(), &["of which a plan covers $0.90 at API prices"]);
    assert_eq!(pleat.log().matches("$0.3000 at API prices").count(), 3);

    let set = Pleat::configured(&provider, "[upstreams.main]\nurl = 'URL'\nbilling = 'Plan'");
    assert_eq!(billing_of(&set, &[]), "plan");
    let held = Pleat::holding(&provider, "");
    assert_eq!(billing_of(&held, &[LOGIN]), "api", "the key that pleat holds takes the login's place");
    let slip = Home::new().with("pleat.toml", "[upstreams.main]\nurl = 'openai'\nbilling = 'flat'");
    slip.run(&["serve"]).fails_with(&["flat", "use api or plan"]);
}

#[test]
fn no_advice_promises_a_subscriber_money() {
    let provider = Strict::new(1_000_000).start();
    let home = Home::new().with("pleat.toml", format!("[upstreams.main]\nurl = '{}'\nbilling = 'plan'", provider.url));
    let (run, mut agent) = (Run::start(&home, &provider, &["--keep", "2000"]), Agent::new(Api::Chat));
    (0..60).for_each(|_| _ = run.post(agent.step(300)));
    let [_, summary] = run.end();
    let table = home.run(&["report"]).out;
    assert_has(&summary, &["at API prices\n", "could have used about", "% less at API prices"]);
    assert!(summary.lines().filter(|line| line.contains('$')).all(|line| line.contains("at API prices")), "{summary}");
    assert!(table.lines().any(|line| line.starts_with("total") && line.ends_with('%')), "{table}");
}

#[test]
fn a_plan_s_windows_show_with_each_session_s_and_project_s_share() {
    let pleat = Pleat::with_clock(&echoing(), &[]);
    let resets = jiff::Timestamp::now().as_second() + 2 * 3600 + 600;
    let call = |session: &str, project: &str, used: &str| {
        let prefix = "anthropic-ratelimit-unified";
        let reply =
            format!("{prefix}-5h-utilization: {used},{prefix}-5h-reset: {resets},{prefix}-7d-utilization: many");
        let labels = [("x-pleat-session", session), ("x-pleat-project", project), ("x-reply", &reply)];
        assert_eq!(billing_of(&pleat, &[&[LOGIN][..], &labels].concat()), "plan");
    };
    for (session, project, used) in [("a", "shop", "0.30"), ("a", "shop", "0.34"), ("a", "shop", "0.38")] {
        call(session, project, used);
    }
    // The first round-trips are now among those that are read only once.
    pleat.home.move_clock(3600);
    call("b", "<blog>", "0.60");
    let line = |session: &str| {
        let mut command = pleat.home.command(&["status"]);
        command.env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", pleat.port));
        finish(&mut command, json!({"session_id": session}).to_string().as_bytes()).out
    };
    assert_has(&line("a"), &["$0.9000 at API prices | 5h 60% used (~12% by this session), resets in 1h"]);
    assert_has(&line("b"), &["5h 60% used (~4% by this session)"]);
    let page = || pleat.call("GET /", &[], "").text();
    assert_has(
        &page(),
        &["Claude's 5h window: 60% used", "shop</a><td>~12%", "&lt;blog&gt;</a><td>~4%", "About 44% was"],
    );
    let gauge =
        |name: &str| pleat.metric(&format!("pleat_plan_window_{name}"), &[("plan", "claude"), ("window", "5h")]);
    assert_eq!([gauge("used_ratio"), gauge("reset_timestamp_seconds")], [0.6, resets as f64]);
    let share = |by: &str, name: &str| pleat.metric(&format!("pleat_plan_window_{by}_used_ratio"), &[(by, name)]);
    assert_eq!([share("session", "a"), share("project", "<blog>")].map(|it| (it * 100.0).round()), [12.0, 4.0]);

    pleat.home.move_clock(2 * 3600);
    assert!(!line("a").contains("5h") && !page().contains("5h window") && gauge("used_ratio") == 0.0);
}

#[test]
fn two_logins_have_their_own_windows_behind_a_gateway_that_names_no_account() {
    let pleat = Pleat::new(&echoing(), &[]);
    let resets = jiff::Timestamp::now().as_second() + 3600;
    for (account, used) in [("work", "0.9"), ("home", "0.6")] {
        let mut request = Agent::new(Api::Messages).request();
        request["metadata"] = json!({"user_id": json!({"account_uuid": account}).to_string()});
        let prefix = "anthropic-ratelimit-unified-5h";
        let reply = format!("{prefix}-utilization: {used},{prefix}-reset: {resets}");
        pleat.call(Api::Messages.target(), &[LOGIN, ("x-reply", &reply)], request.to_string());
    }
    assert_has(&pleat.call("GET /", &[], "").text(), &["90% used", "60% used"]);
}
