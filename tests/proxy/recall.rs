//! Getting back what a cut left out: `pleat mcp`, `--recall on`, and results that say "unchanged".

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::*;

const WINDOW: u64 = 9000;
const NEEDLE: &str = "the quota for zone Örebro is 4711";
const UNCHANGED: &str = "File unchanged since last read. Refer to the earlier result.";

/// The real tool server's answer to one request.
fn ask_server(method: &str, parameters: Value) -> Value {
    let mut server = Home::new().command(&["mcp"]);
    let mut server = server.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut send = |mut message: Value| {
        message["jsonrpc"] = "2.0".into();
        writeln!(server.stdin.as_mut().unwrap(), "{message}").unwrap();
    };
    let hello =
        json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}});
    send(json!({"id": 1, "method": "initialize", "params": hello}));
    lines.next().unwrap().unwrap();
    send(json!({"method": "notifications/initialized"}));
    send(json!({"id": 2, "method": method, "params": parameters}));
    let mut answer: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
    assert!(server.wait().unwrap().success());
    answer["result"].take()
}

fn tool_content(arguments: &Value) -> Value {
    ask_server("tools/call", json!({"name": "recall", "arguments": arguments}))["content"].take()
}

struct Session {
    provider: Provider,
    pleat: Pleat,
    agent: Agent,
}

impl Session {
    fn new(api: Api, flags: &[&str]) -> Self {
        let provider = Strict::new(WINDOW).with(|it| it.binds_reasoning = api == Api::Messages).start();
        let mut agent = Agent::new(api);
        if api == Api::Messages {
            agent.frame["model"] = "claude-opus-5-5".into();
        }
        Self { pleat: Pleat::new(&provider, &[flags, &["--window", &WINDOW.to_string()]].concat()), provider, agent }
    }

    /// Returns the newest result as the model was sent it. Nothing may be refused, and only a cut may break the cache.
    fn send(&mut self) -> String {
        let (posts, cuts) = (self.provider.posts().len(), self.pleat.cuts());
        let reply = self.pleat.ok(self.agent.api, &self.agent.request()).json();
        let last_two = self.provider.posts().split_off(posts.saturating_sub(1));
        assert_eq!(self.provider.posts().len(), posts + 1);
        assert!(breaks(&last_two) <= self.pleat.cuts() - cuts);
        self.agent.thinking = reply["content"].get(0).cloned();
        turns(&self.sent()).into_iter().rfind(|turn| turn.role == "tool").unwrap().text
    }

    fn sent(&self) -> Value {
        self.provider.last().json()
    }

    fn read(&mut self, path: &str, text: &str) -> String {
        self.agent.calls(&[(json!({"path": path}), text.into())]);
        self.send()
    }

    fn work_through_cuts(&mut self, cuts: usize) {
        let wanted = self.pleat.cuts() + cuts;
        while self.pleat.cuts() < wanted {
            self.agent.step(700);
            self.send();
        }
    }

    fn recall(&mut self, arguments: Value) -> String {
        let content = tool_content(&arguments);
        let result = match (self.agent.api, content[1]["data"].as_str()) {
            (_, None) => content[0]["text"].clone(),
            (Api::Messages, Some(data)) => {
                json!([content[0], {"type": "image", "cache_control": {"type": "ephemeral"},
                    "source": {"type": "base64", "media_type": "image/png", "data": data}}])
            }
            (_, Some(data)) => json!([{"type": "input_text", "text": content[0]["text"]},
                {"type": "input_image", "image_url": format!("data:image/png;base64,{data}")}]),
        };
        self.agent.tool = "mcp__pleat__recall";
        self.agent.calls(&[(arguments, result)]);
        self.agent.tool = "read";
        self.send()
    }
}

fn haystack() -> String {
    format!("{}{NEEDLE}\n{}", words(900, 600), words(901, 600))
}

fn first_match(pattern: &str, text: &str) -> Option<String> {
    Some(regex::Regex::new(pattern).unwrap().captures(text)?[1].to_owned())
}

fn handle_in(text: &str) -> Option<String> {
    first_match(r"; recall ([\w+-]+)\]", text)
}

#[test]
fn the_server_offers_one_harmless_tool_and_says_when_nothing_filled_its_answer() {
    let tools = ask_server("tools/list", json!({}))["tools"].take();
    assert_eq!((&tools[0]["name"], &tools[0]["annotations"]["readOnlyHint"]), (&json!("recall"), &json!(true)));
    assert_eq!(ask_server("tools/call", json!({"name": "recall", "arguments": {"handle": " "}}))["isError"], true);
    let mut session = Session::new(Api::Chat, &[]);
    assert_has(&session.recall(json!({"words": "a \"b\" <c>"})), &["words=a+%22b%22+%3Cc%3E", "needs --recall on"]);
}

#[test]
fn what_is_recalled_by_words_holds_still_across_a_restart_and_the_next_cut() {
    for api in APIS {
        let mut session = Session::new(api, &["--recall", "on", "--strategy", "drop"]);
        session.read("quotas.txt", &haystack());
        session.work_through_cuts(1);
        assert!(!session.sent().to_string().contains(NEEDLE));
        assert_has(&session.sent().to_string(), &["the recall tool"]);
        for _ in 0..3 {
            session.agent.step(700);
            session.send();
        }
        let recalled = session.recall(json!({"words": "the örebro QUOTA"}));
        assert_has(&recalled, &[NEEDLE, "the result of read `quotas.txt`"]);
        assert!(recalled.len() < 1500 && !recalled.contains("pleat-recall"), "{recalled}");

        session.pleat.restart();
        session.work_through_cuts(1);
        assert_has(&said_by("tool", &session.sent()), &[&recalled]);
        session.work_through_cuts(2);
        assert!(!session.sent().to_string().contains(NEEDLE));
        assert!(!session.pleat.home.contents("data").to_lowercase().contains("rebro"));
    }
}

#[test]
fn a_marker_s_handle_leads_through_all_that_it_stands_for_in_bounded_pieces() {
    let mut session = Session::new(Api::Messages, &["--recall", "on", "--strategy", "truncate"]);
    let long = words(77, 12_000);
    let shortened = session.read("long.txt", &long);
    let (head, rest) = shortened.split_once("[pleat: ").unwrap();
    let mut pieces = vec![head.to_owned()];
    let mut handle = handle_in(&shortened);
    while let Some(next) = handle {
        let recalled = session.recall(json!({"handle": next}));
        assert!(size(&json!({"messages": [{"content": recalled}]})) < WINDOW * 3 / 10);
        pieces.push(first_match(r"(?s)then\]\n(.*)\[pleat: ", &recalled).unwrap());
        handle = handle_in(&recalled);
    }
    pieces.push(rest.split_once("]\n").unwrap().1.to_owned());
    assert!(pieces.len() > 4);
    assert_has(&session.recall(json!({"handle": "steps"})), &["the result of read `long.txt`"]);
    assert!(pieces.concat().starts_with(&long[..long.len() - pieces.last().unwrap().len()]));
    assert!(long.ends_with(pieces.last().unwrap()));
    assert!(!said_by("tool", &session.sent()).contains("pleat-recall"));
}

#[test]
fn dropped_steps_are_listed_and_what_is_unknown_gets_a_plain_answer() {
    let mut session = Session::new(Api::Chat, &["--recall", "on", "--strategy", "drop"]);
    assert_has(&session.recall(json!({"words": "quota"})), &["no omitted text"]);
    session.read("quotas.txt", &haystack());
    session.work_through_cuts(1);
    let line = words(3, 700).lines().nth(33).unwrap().to_owned();
    assert_has(&session.recall(json!({"words": line})), &[&line]);
    assert_has(&session.recall(json!({"words": "303"})), &["no omitted text"]);
    let list = session.recall(json!({"handle": "steps"}));
    let handle = first_match(r"(\w+): the result of read `quotas.txt`", &list).unwrap();
    assert_has(&session.recall(json!({"handle": format!("recall `{}`", handle.to_uppercase())})), &[NEEDLE]);
    for unknown in ["abcdef", "img-abcdef", "what?", &format!("{handle}+99999999"), "abcdef+99999999999999999999999"] {
        let content = tool_content(&json!({"handle": unknown}));
        session.agent.tool = "recall";
        assert_has(&session.read("", content[0]["text"].as_str().unwrap()), &["nothing in this conversation"]);
    }
    session.agent.tool = "read";
    let placeholder = tool_content(&json!({"handle": handle}))[0]["text"].take();
    assert_eq!(
        session.read("tests/recall_test.py", placeholder.as_str().unwrap()),
        placeholder,
        "a file asks for nothing"
    );

    let mut other = Agent::new(Api::Chat);
    other.tool = "recall";
    session.pleat.ok(Api::Chat, &other.calls(&[(json!({}), placeholder)]).request());
    assert_has(&said_by("tool", &session.sent()), &["nothing in this conversation"]);
}

#[test]
fn an_image_comes_back_in_the_place_of_a_blank_one() {
    for api in [Api::Messages, Api::Responses] {
        let mut session = Session::new(api, &["--recall", "on", "--strategy", "mask"]);
        session.agent.screenshot(5000);
        session.send();
        session.work_through_cuts(1);
        let image = png(1280, 720, 5000);
        assert!(!session.sent().to_string().contains(&image));
        let handle = first_match(r"recall (img-\w+)", &session.sent().to_string()).unwrap();
        assert_has(&session.recall(json!({"handle": handle})), &["an image from read `screen`"]);
        let sent = session.sent();
        let newest = sent[api.history()].as_array().unwrap().last().unwrap().to_string();
        assert!(newest.contains(&image) && (api != Api::Messages || newest.contains("cache_control")));
        session.work_through_cuts(3);
        assert!(!session.sent().to_string().contains("iVBOR"), "neither the image nor the blank one is left");
    }
}

#[test]
fn an_unchanged_file_is_given_again_only_if_it_was_cut() {
    for api in APIS {
        let mut session = Session::new(api, &["--strategy", "drop"]);
        session.read("quotas.txt", &haystack());
        assert_eq!(session.read("quotas.txt", UNCHANGED), UNCHANGED);
        session.work_through_cuts(1);
        assert_eq!(session.read("never-read.txt", UNCHANGED), UNCHANGED);
        assert_has(&session.read("quotas.txt", UNCHANGED), &[UNCHANGED, &haystack()]);
        assert_eq!(session.read("quotas.txt", UNCHANGED), UNCHANGED);
    }
}

#[test]
fn a_cut_does_not_take_what_the_newest_step_calls_unchanged() {
    let mut session = Session::new(Api::Chat, &["--strategy", "drop"]);
    session.agent.calls(&[(json!({"path": "quotas.txt"}), haystack().into())]);
    for _ in 0..12 {
        session.agent.step(700);
    }
    assert_has(&session.read("quotas.txt", UNCHANGED), &[&haystack()]);
}

#[test]
fn many_unchanged_files_in_one_step_still_fit() {
    let mut session = Session::new(Api::Chat, &[]);
    let reads = |result: &dyn Fn(usize) -> String| -> Vec<(Value, Value)> {
        (0..64).map(|file| (json!({"path": file.to_string()}), result(file).into())).collect()
    };
    reads(&|file| words(file, 600)).chunks(1).for_each(|read| _ = session.agent.calls(read));
    session.send();
    session.agent.calls(&reads(&|_| UNCHANGED.to_owned()));
    session.send();
    assert_has(&said_by("tool", &session.sent()), &["here it is again"]);
}

#[test]
fn a_word_in_one_long_line_is_found_wherever_it_stands() {
    let mut session = Session::new(Api::Chat, &["--recall", "on", "--strategy", "drop"]);
    let id = |number: usize| format!("ticket-{:x}-of-the-long-winded-kind", number * 2_654_435_761);
    session.read("tickets.json", &json!((0..24).map(id).collect::<Vec<_>>()).to_string());
    session.work_through_cuts(1);
    for number in 0..24 {
        assert_has(
            &session.recall(json!({"handle": "none", "words": format!("nowhere|{}", id(number))})),
            &[&id(number)],
        );
    }
}

#[test]
fn calls_without_ids_are_paired_with_their_results_in_order() {
    for names_tools in [true, false] {
        let provider = Provider::easy();
        let pleat = Pleat::new(&provider, &["--window", "6000", "--strategy", "drop"]);
        let reads = |files: &[(&str, String)]| {
            let calls =
                files.iter().map(|(path, _)| json!({"function": {"name": "read", "arguments": {"path": path}}}));
            let results = files
                .iter()
                .map(|(_, text)| json!({"role": "tool", "tool_name": names_tools.then_some("read"), "content": text}));
            [json!({"role": "assistant", "content": "", "tool_calls": calls.collect::<Value>()})]
                .into_iter()
                .chain(results)
                .collect::<Vec<_>>()
        };
        let mut request = ollama_request(30, names_tools);
        let history = request["messages"].as_array_mut().unwrap();
        history.splice(2..2, reads(&[("first", words(801, 300)), ("second", words(802, 300))]));
        history.extend(reads(&[("first", UNCHANGED.to_owned())]));
        assert_eq!(pleat.call("POST /api/chat", &[], request.to_string()).status(), 200);
        let sent = provider.last().text();
        assert_eq!([sent.contains("801029"), sent.contains("802029")], [true, false]);
    }
}
