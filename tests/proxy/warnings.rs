//! `--notify`

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::support::*;

fn notifying(hook: &Provider, team: &str) -> Pleat {
    Pleat::for_teams(&obliging(), &format!("notify = '{}/T0/secret'\n[teams.web]\n{team}", hook.url))
}

fn events(hook: &Provider) -> Vec<String> {
    let event = |post: &Message| {
        let figures = post.json()["pleat"].take();
        format!("{} {}", figures["client"].as_str().unwrap_or("team"), figures["event"].as_str().unwrap())
    };
    let mut events: Vec<String> = hook.posts().iter().map(event).collect();
    events.sort();
    events
}

#[test]
fn each_warning_comes_once_for_an_account_and_period_across_servers_and_restarts() {
    let hook = Provider::raw(|_, wire| wire.reply(200, "", "ok"));
    let mut pleat = notifying(&hook, "daily_usd = 1\n[clients.last]\ndaily_usd = 0");
    let [ann, last] = ["ann --team web", "last"].map(|words| pleat.add_key(words));
    let other = pleat.beside(&[]);
    let spend = |pleats: [&Pleat; 2], times: usize| pleats.iter().cycle().take(times).for_each(|it| _ = it.spend(&ann));
    spend([&pleat, &pleat], 8);
    eventually("the first warning", || events(&hook) == ["team near_limit"]);
    let text = hook.last().json()["text"].take();
    assert_has(
        text.as_str().unwrap(),
        &["80% of the daily limit of $1.00 for team 'web' is used ($0.80 spent); it resets at"],
    );
    spend([&pleat, &other], 8);
    eventually("the second warning", || events(&hook).len() >= 2);
    pleat.restart();
    spend([&pleat, &other], 4);
    // Warnings go out in order, so this one shows that no other is still to come.
    pleat.spend(&last);
    eventually("the last warning", || events(&hook).len() >= 3);
    assert_eq!(events(&hook), ["last refused", "team near_limit", "team refused"]);

    pleat.home.move_clock(86_400);
    spend([&other, &other], 11);
    eventually("the next day's", || events(&hook).len() == 5);
}

#[test]
fn a_name_cannot_mention_or_link() {
    let hook = Provider::raw(|_, wire| wire.reply(200, "", "ok"));
    let pleat = notifying(&hook, "session_usd = 0.1");
    let headers = [("x-api-key", &*pleat.add_key("ann --team web")), ("x-pleat-session", "<!channel> & \"<a|b>\"")];
    pleat.call(Api::Responses.target(), &headers, ten_cents().to_string());
    eventually("the warning", || !hook.posts().is_empty());
    let posted = hook.last().json();
    assert_has(posted["text"].as_str().unwrap(), &["for client 'ann'", "&lt;!channel&gt; &amp;"]);
    assert!(posted["mrkdwn"] == false && !posted.to_string().contains('<'));
}

#[test]
fn a_hook_that_fails_gets_the_warning_later_and_one_that_hangs_holds_up_no_request() {
    let tries = AtomicUsize::new(0);
    let hook = Provider::raw(move |_, wire| match tries.fetch_add(1, Relaxed) {
        0 => wire.reply(503, "", ""),
        1 => wire.reply(200, "", "ok"),
        _ => _ = wire.wait_for_close(),
    });
    let pleat = notifying(&hook, "each_daily_usd = 0.1");
    let [ann, bo] = ["ann --team web", "bo --team web"].map(|words| pleat.add_key(words));
    pleat.spend(&ann);
    eventually("a second try", || events(&hook) == ["ann near_limit"; 2]);
    assert_eq!(pleat.spend(&ann).status(), 402);
    eventually("the hook hangs", || hook.posts().len() == 3);
    assert_eq!([(); 2].map(|()| pleat.spend(&bo).status()), [200, 402]);
    assert_has(&pleat.log(), &["did not accept a warning", "503"]);
    assert!(!pleat.log().contains("secret"));
}
