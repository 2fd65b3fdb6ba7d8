//! `pleat compare --live`

use crate::support::*;

const PRICES: &str = "[models.m]\ninput = 1\noutput = 1";
/// What each answer is billed, in dollars.
const CALL_PRICE: f64 = 0.005;

/// It goes on while it sees the first file's text. Else it reads that again, and talks like pleat.
fn forgetful_model() -> Provider {
    Provider::new(None, |request, wire| {
        let usage = json!({"prompt_tokens": 4990, "completion_tokens": 10});
        if request.json()["tools"].is_null() {
            return wire.json(200, &completion("All files so far were read.", &usage));
        }
        let remembers = request.text().contains(" 1015\\n");
        let (said, path) =
            if remembers { ("", "src/next.rs") } else { ("[pleat: some lines omitted]", "src/file_0.rs") };
        let function = json!({"name": "read", "arguments": json!({"path": path}).to_string()});
        let mut reply = completion(said, &usage);
        reply["choices"][0]["message"]["tool_calls"] = json!([{"id": "c", "type": "function", "function": function}]);
        wire.json(200, &reply);
    })
}

fn home(api: Api) -> Home {
    Home::new().with("pleat.toml", PRICES).with("task.json", Agent::after(api, 30, 300).request().to_string())
}

fn ask(home: &Home, provider: &Provider, flags: &[&str]) -> Ran {
    let common = ["compare", "task.json", "--window", "5000", "--json", "--live-steps", "4", "--live-model", "m"];
    let mut command = home.command(&[&common[..], &["--live", &provider.url], flags].concat());
    finish(command.env("PLEAT_LIVE_KEY", "sk-live-secret"), b"")
}

#[test]
fn it_tells_what_a_model_does_after_a_cut_and_a_second_run_is_free() {
    for api in APIS {
        let (home, provider) = (home(api), forgetful_model());
        let first = ask(&home, &provider, &["--strategy", "drop"]);
        assert_has(&first.err, &["sends the text of your conversations to", "for 12 calls"]);
        let live = first.json()["results"][0]["live"].take();
        let names = ["answered", "agreement", "self_agreement", "reads_again", "reads_again_uncut", "copies_marker"];
        assert_eq!(names.map(|name| live[name].as_f64().unwrap()), [4.0, 0.0, 1.0, 1.0, 0.0, 1.0]);
        assert_dollars(first.json()["live"]["usd"].as_f64().unwrap(), 12.0 * CALL_PRICE);
        for request in provider.posts() {
            assert_eq!(request.header("authorization"), Some("Bearer sk-live-secret"));
            assert_eq!(defect(&request.json(), &turns(&request.json())), None);
        }

        let second = ask(&home, &provider, &["--strategy", "drop"]).json();
        assert_eq!([&second["results"][0]["live"], &second["live"]["usd"]], [&live, &json!(0.0)]);
        assert_eq!(provider.posts().len(), 12);
        assert!(!home.contents(".").contains("sk-live-secret"));
    }
}

#[test]
fn it_shows_the_price_first_stops_at_the_limit_and_goes_on_from_there() {
    let (home, provider) = (home(Api::Chat), forgetful_model());
    assert_has(&ask(&home, &provider, &["--strategy", "drop", "--max-usd", "0"]).err, &["up to $0.1"]);
    assert_eq!(provider.posts().len(), 0);
    let stopped = ask(&home, &provider, &["--strategy", "drop", "--max-usd", "0.04"]).json()["live"].take();
    let spent = provider.posts().len() as f64 * CALL_PRICE;
    assert!(stopped["stopped_at_max_usd"] == true && spent > 0.0 && spent <= 0.04, "{stopped}");
    assert_eq!(ask(&home, &provider, &["--strategy", "drop"]).json()["results"][0]["live"]["answered"], 4);
    assert_eq!(provider.posts().len(), 12);
}

#[test]
fn the_same_model_writes_the_summaries() {
    let (home, provider) = (home(Api::Chat), forgetful_model());
    home.run(&["compare", "task.json", "--strategy", "summarize"]).fails_with(&["--live"]);
    let result = ask(&home, &provider, &["--strategy", "summarize"]).json()["results"][0].take();
    assert!(result["cuts"].as_u64().unwrap() > 1 && result["fallbacks"] == 0, "{result}");
    assert_has(&provider.last().text(), &["All files so far were read."]);
}

#[test]
fn only_steps_whose_whole_history_fits_the_model_are_sampled() {
    let (home, provider) = (home(Api::Chat).with("pleat.toml", format!("{PRICES}\nwindow = 9000")), forgetful_model());
    assert_eq!(ask(&home, &provider, &["--strategy", "drop"]).json()["results"][0]["live"]["answered"], 4);
    assert!(provider.posts().iter().all(|request| size(&request.json()) + 2048 <= 9000));
}

#[test]
fn a_wrong_key_stops_it_with_the_fix() {
    let provider = Provider::new(None, |_, wire| wire.json(401, &json!({"error": {"message": "No such key."}})));
    ask(&home(Api::Chat), &provider, &[]).fails_with(&["No such key.", "PLEAT_LIVE_KEY"]);
    assert_eq!(provider.posts().len(), 1);
}

#[test]
fn empty_answers_do_not_agree() {
    let usage = json!({"prompt_tokens": 4990, "completion_tokens": 48});
    let provider = Provider::new(None, move |_, wire| wire.json(200, &completion("", &usage)));
    let result = ask(&home(Api::Chat), &provider, &["--strategy", "drop", "--live-tokens", "48"]).json();
    let live = &result["results"][0]["live"];
    assert_eq!([&live["sampled"], &live["answered"], &live["agreement"]], [&json!(4), &json!(0), &Value::Null]);
    assert_has(&provider.last().text(), &["tokens\":48"]);
}
