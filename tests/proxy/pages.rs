//! What the pages say. `e2e/test_pages.py` tries them in a browser.

use crate::support::*;

fn page(pleat: &Pleat, path: &str) -> String {
    let reply = pleat.call(&format!("GET {path}"), &[], "");
    assert_eq!(reply.status(), 200, "{}", reply.text());
    reply.text().replace("&#x2f;", "/")
}

/// It has one round-trip of its own, and one of the last hour for each of `trips`.
fn holding(trips: impl Iterator<Item = Value>) -> Pleat {
    let pleat = Pleat::new(&Provider::easy(), &[]);
    pleat.ok(Api::Chat, &Agent::new(Api::Chat).request());
    let start = jiff::Timestamp::now().as_millisecond() - 3_600_000;
    let lines = trips.zip(start..).map(|(mut trip, at)| {
        (trip["id"], trip["at"]) = (json!(format!("t{}", at - start + 1)), json!(at));
        format!("{}\n", json!({"trip": trip}))
    });
    pleat.leave_in_journal(&lines.collect::<String>());
    pleat
}

#[test]
fn a_long_conversation_is_summed_whole_and_shown_in_pages() {
    let trip = |number: i64| {
        let cost = if number == 7 { 5_000_000_000_i64 } else { 10_000_000 };
        json!({"conversation": "long", "model": "opus", "status": 200, "cost": cost, "estimated": number == 7, "sections": {"user": 1000}})
    };
    let pleat = holding((1..=1500).map(trip));
    let latest = page(&pleat, "/ui/conversation?id=long");
    assert_has(&latest, &["501 to 1,500 of 1,500", "<strong>~$19.99<", "1,500,000", "trip?id=t7\"", "to=500"]);
    assert_has(&page(&pleat, "/ui/conversation?id=long&to=500"), &["1 to 500 of 1,500", "to=1500"]);
    assert_has(&page(&pleat, "/ui/trip?id=t7"), &["~$5.00", "opus", "conversation?id=long"]);
    assert_has(&page(&pleat, "/ui/trip?id=t0"), &["No such round-trip"]);
}

#[test]
fn tables_say_what_they_leave_out_and_conversations_are_sorted_searched_and_paged() {
    let trip = |number: i64| json!({"conversation": format!("c{number}"), "client": format!("client_{}", number % 10), "cost": (200 - number) * 1_000_000_000});
    let pleat = holding((1..=120).map(trip));
    assert_has(&page(&pleat, "/"), &["and 5 more", "all=client", "search all 121"]);
    assert_has(&page(&pleat, "/?clinet=ann&all=tag"), &["ignores clinet in its address"]);
    assert_has(&page(&pleat, "/?all=client"), &["?client=client_0"]);
    let listed = |query: &str| -> Vec<String> {
        let (text, boxes) =
            (page(&pleat, &format!("/ui/conversations?{query}")), regex::Regex::new("Compare (c\\d{1,3})\"").unwrap());
        boxes.captures_iter(&text).map(|found| found[1].to_owned()).collect()
    };
    assert_eq!(listed("")[..2], ["c120", "c119"]);
    assert_eq!(listed("sort=spend&page=2")[..2], ["c51", "c52"]);
    assert_eq!(listed("search=CLIENT_3+c11"), ["c113"]);
    assert!(listed("search=%25").is_empty() && listed("page=4").is_empty());
    assert_eq!(listed("client=client_3&client=client_4").len(), 24);
}

#[test]
fn two_conversations_share_a_scale() {
    let trip = |(id, tokens, window)| json!({"conversation": id, "window": window, "sections": {"user": tokens}});
    let pleat = holding([("a", 9000, 32_000), ("b", 5000, 1_000_000)].map(trip).into_iter());
    assert_eq!(page(&pleat, "/ui/conversation?id=a&id=b").matches("<span>40k<").count(), 2);
}

#[test]
fn a_bad_address_gets_its_cause_and_the_fix() {
    let pleat = holding([].into_iter());
    let causes = [
        ("/?since=01/02/2026", "ambiguous"),
        ("/?range=%3Cb%3E", "&lt;b&gt;"),
        ("/?since=today&until=yesterday", "since must come before until"),
        ("/?tool=read&client=ann", "cannot be combined with"),
        ("/ui/conversations?sort=size", "latest, spend"),
        ("/ui/conversations?page=0", "at least 1"),
        ("/ui/conversation?id=a&to=-1", "at least 1"),
    ];
    for (path, cause) in causes {
        let reply = pleat.call(&format!("GET {path}"), &[], "");
        assert!(reply.status() == 400 && reply.text().contains(cause), "{path}: {}", reply.text());
    }
    for range in
        ["range=all", "range=9999", "since=1970&until=9999", "until=1971", "tool=read", "client=%00", "range=1y"]
    {
        page(&pleat, &format!("/?{range}"));
    }
}

#[test]
fn the_welcome_names_each_upstream_and_the_clients() {
    let config = "[upstreams]\nteam = 'URL'\nlab = 'URL'\n[clients.ann]\nkey = 'secret-key-ann'";
    let welcome = page(&Pleat::configured(&Provider::easy(), config), "/");
    assert_has(&welcome, &["/team/v1", "/lab/v1", "the key of ann", "x-pleat-key"]);
    assert!(!welcome.contains("secret-key-ann"));
}

#[test]
fn the_line_to_paste_sends_no_vendor_the_other_s_key() {
    for (vendor, expected) in [("openai", [true, false]), ("anthropic", [false, true]), ("ollama", [true, true])] {
        let welcome = page(&Pleat::at(Home::new(), &["--upstream", vendor]), "/");
        assert_eq!([" OPENAI_BASE_URL=", " ANTHROPIC_BASE_URL="].map(|it| welcome.contains(it)), expected, "{vendor}");
    }
}
