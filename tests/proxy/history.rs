//! A conversation's text on its page.

use crate::support::*;

const MARKUP: &str = "<script>alert(1)</script>";

/// Returns the conversation's id.
fn converse(pleat: &Pleat, api: Api, task: &str, headers: &[(&str, &str)]) -> String {
    let mut agent = Agent::new(api);
    agent.history.last_mut().unwrap()["content"] = task.into();
    agent.calls(&[(json!({"path": "page.html"}), format!("{}{MARKUP}\n{}", words(1, 400), words(2, 400)).into())]);
    let replies: Vec<Message> =
        (0..12).map(|_| pleat.call(api.target(), headers, agent.step(800).request().to_string())).collect();
    assert!(replies.iter().all(|reply| reply.status() == 200));
    replies[11].header("x-pleat-conversation").unwrap().to_owned()
}

fn page(pleat: &Pleat, id: &str) -> String {
    pleat.call(&format!("GET /ui/conversation?id={id}"), &[], "").text()
}

/// The text of the folds that hold what was removed.
fn removed(page: &str) -> String {
    page.split("<details class=\"removed\">")
        .skip(1)
        .map(|fold| fold.split("</details>\n<div").next().unwrap())
        .collect()
}

#[test]
fn what_was_cut_is_marked_in_place_and_stays_text() {
    for (api, strategy) in APIS.into_iter().zip(["drop", "truncate", "mask"]) {
        let provider = Strict::new(9000).start();
        let pleat = Pleat::new(&provider, &[]);
        let id = converse(&pleat, api, TASK, &[("x-pleat-strategy", strategy)]);
        assert!(!provider.last().text().contains(MARKUP));
        converse(&pleat, api, "Another task.", &[]);
        let page = page(&pleat, &id);
        assert_has(&page, &[TASK, "id=\"change-1\"", "href=\"#change-1\"", " added\">"]);
        assert_has(&removed(&page), &["&lt;script&gt;alert(1)"]);
        assert!(!page.contains(MARKUP) && !page.contains("Another task.") && !removed(&page).contains(TASK));
        assert!(!pleat.home.contents("data").contains("alert(1)"));
    }
}

#[test]
fn after_a_restart_only_a_recording_has_the_text() {
    let provider = Strict::new(9000).start();
    let mut pleat = Pleat::new(&provider, &["--record", "saved"]);
    let id = converse(&pleat, Api::Messages, TASK, &[]);
    let from_memory = page(&pleat, &id);
    assert_has(&from_memory, &["id=\"change-1\""]);
    pleat.restart();
    assert_eq!(page(&pleat, &id), from_memory);
    std::fs::remove_dir_all(pleat.home.path("saved")).unwrap();
    assert_has(&page(&pleat, &id), &["does not hold the text"]);
}

#[test]
fn named_clients_text_is_shown_only_on_request() {
    let provider = Strict::new(9000).start();
    for (setting, is_shown) in [("", false), ("show_text = 'on'", true)] {
        let pleat =
            Pleat::configured(&provider, &format!("upstream = 'URL'\n{setting}\n[clients.ci]\nkey = 'secret-key-own'"));
        let page = page(&pleat, &converse(&pleat, Api::Chat, TASK, &[("authorization", "Bearer secret-key-own")]));
        assert_eq!((page.contains(TASK), page.contains("--show-text on")), (is_shown, !is_shown));
    }
}
