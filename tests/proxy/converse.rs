//! Bedrock's Converse. `e2e/test_transports.py` runs its real clients.

use crate::support::*;

const CLAUDE: &str = "/model/us.anthropic.claude-sonnet-4-5-20250929-v1%3A0/converse";
const NOVA: &str = "/model/amazon.nova-pro-v1%3A0/converse";

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn answering(usage: Value) -> Provider {
    let reply = json!({"output": {"message": {"content": [{"text": "Notes."}]}}, "usage": usage});
    Provider::new(None, move |_, wire| wire.json(200, &reply))
}

fn post(pleat: &Pleat, path: &str, request: &Value) -> Message {
    pleat.call(&format!("POST {path}"), &[], request.to_string())
}

/// The roles alternate, each block has one kind, each call is answered next, and only the user mixes text with results.
#[track_caller]
fn assert_valid(request: &Value) {
    let mut open: Vec<&Value> = Vec::new();
    for (message, role) in list(&request["messages"]).iter().zip(["user", "assistant"].iter().cycle()) {
        let blocks = list(&message["content"]);
        let ids = |kind: &str| blocks.iter().filter_map(|block| block[kind].get("toolUseId")).collect::<Vec<_>>();
        assert_eq!((&message["role"], ids("toolResult")), (&json!(role), open), "{message}");
        assert!(blocks[0]["cachePoint"].is_null() && blocks.iter().all(|it| it.as_object().unwrap().len() == 1));
        let is_user_s = |text: &Value| text.as_str().unwrap().starts_with("Mind the totals.");
        let text = blocks.iter().find_map(|block| block.get("text"));
        assert!(ids("toolResult").is_empty() || text.is_none_or(is_user_s), "{message}");
        open = ids("toolUse");
    }
    let text = request.to_string();
    assert!(open.is_empty() && !text.contains(r#""text":"""#) && text.matches("cachePoint").count() <= 4);
    assert_has(&text, &[TASK]);
}

fn without_cache_points(request: &Value) -> Vec<Value> {
    let blocks = list(&request["messages"]).iter().flat_map(|message| list(&message["content"]));
    blocks.filter(|block| block["cachePoint"].is_null()).cloned().collect()
}

#[test]
fn each_strategy_s_cuts_are_valid_and_hold_while_the_cache_points_move() {
    for (strategy, has_cache_points) in
        [("fold", true), ("truncate", false), ("mask", true), ("drop", false), ("summarize", true)]
    {
        let provider = answering(json!({}));
        let pleat = Pleat::new(&provider, &["--window", "9000", "--strategy", strategy]);
        (1..40).for_each(|steps| _ = post(&pleat, CLAUDE, &converse_request(steps, has_cache_points)));
        assert!(provider.posts().iter().all(|request| request.path().ends_with("/converse")));
        let sent: Vec<Value> =
            provider.posts().iter().map(Message::json).filter(|it| it["toolConfig"].is_object()).collect();
        sent.iter().for_each(assert_valid);
        let prompts: Vec<_> = sent.iter().map(without_cache_points).collect();
        let breaks = prompts.windows(2).filter(|pair| !pair[1].starts_with(&pair[0])).count();
        assert!(breaks >= 2 && breaks == pleat.cuts(), "{strategy}: {breaks}");
        let last = sent.last().unwrap().to_string();
        assert_has(&last, &["Mind the totals.", r#"{"cachePoint":{"type":"default""#]);
        assert_eq!(
            (last.contains(r#""ttl":"1h""#), last.contains("Notes.")),
            (has_cache_points, strategy == "summarize")
        );
        assert_eq!(pleat.total()["fallbacks"], 0, "{strategy}");
    }
}

#[test]
fn only_a_model_that_takes_cache_points_gets_pleat_s_and_a_refusal_of_them_goes_unseen() {
    let provider = Provider::new(None, |request, wire| match request.text().contains("cachePoint") {
        true => wire.json(
            403,
            &json!({"message": "You invoked an unsupported model or your request did not allow prompt caching."}),
        ),
        false => wire.json(200, &json!({"usage": {"inputTokens": 900}})),
    });
    let pleat = Pleat::new(&provider, &[]);
    for (path, retries) in [(NOVA, 0), (CLAUDE, 1)] {
        let before = provider.posts().len();
        (1..6).for_each(|steps| assert_eq!(post(&pleat, path, &converse_request(steps, false)).status(), 200));
        assert_eq!((provider.posts().len() - before, provider.last().path()), (5 + retries, path));
        assert_eq!(provider.last().json(), converse_request(5, false));
    }
}

#[test]
fn the_bill_has_each_token_once_and_the_lifetime_of_each_write() {
    let figures = |input: u64| {
        json!({"inputTokens": input, "cacheReadInputTokens": 10_000, "cacheWriteInputTokens": 3000, "outputTokens": 100,
            "totalTokens": 14_100, "cacheDetails": [{"ttl": "1h", "inputTokens": 2000}, {"ttl": "5m", "inputTokens": 1000}]})
    };
    for usage in [figures(1000), figures(14_000)] {
        let pleat = Pleat::new(&answering(usage), &[]);
        post(&pleat, CLAUDE, &converse_request(1, true));
        assert_eq!((pleat.tokens(), &pleat.total()["estimated"]), ([1000, 10_000, 3000, 100], &json!(0)));
        // A region costs a tenth more than Anthropic's own prices.
        assert_dollars(pleat.cost(), 1.1 * (0.003 + 0.003 + 0.00375 + 0.012 + 0.0015));
    }
}

#[test]
fn a_stream_is_relayed_and_read_and_an_overflow_in_it_is_retried() {
    let event = |name, payload: Value| aws_frame("event", (":event-type", name), &payload);
    let start = event("messageStart", json!({"role": "assistant"}));
    let answer = [
        start.clone(),
        event("contentBlockStart", json!({"start": {"toolUse": {"toolUseId": "a", "name": "read"}}})),
        event("contentBlockDelta", json!({"delta": {"toolUse": {"input": "{}"}}})),
        event("messageStop", json!({"stopReason": "tool_use"})),
        event("metadata", json!({"usage": {"inputTokens": 4000, "outputTokens": 7}, "serviceTier": {"type": "flex"}})),
    ];
    let too_long = json!({"message": "Input is too long for requested model."});
    let refusal = [start, aws_frame("exception", (":exception-type", "validationException"), &too_long)].concat();
    let whole = answer.concat();
    let provider = Provider::new(None, move |request, wire| {
        let body = if request.body.len() > 40_000 { &refusal } else { &whole };
        wire.reply(200, "content-type: application/vnd.amazon.eventstream\r\n", body);
    });
    let pleat = Pleat::new(&provider, &[]);
    assert_eq!(post(&pleat, &format!("{NOVA}-stream"), &converse_request(40, false)).body, answer.concat());
    assert_eq!((pleat.tokens(), pleat.cuts(), &pleat.total()["calls"]), ([4000, 0, 0, 7], 1, &json!(1)));
    assert_dollars(pleat.cost(), (4000.0 * 0.4 + 7.0 * 1.6) / 1e6);
}

#[test]
fn pleat_s_own_errors_have_aws_s_shape_and_a_saved_request_is_recognised() {
    let pleat = Pleat::holding(&answering(json!({})), "[clients.ann]\nkey = 'secret-key-ann'");
    let refusal = post(&pleat, CLAUDE, &converse_request(1, false)).json();
    assert_eq!(refusal["__type"], "AccessDeniedException");
    assert_has(refusal["message"].as_str().unwrap(), &["pleat:"]);

    let home = Home::new().with("request.json", converse_request(6, true).to_string());
    let count = home.run(&["count", "request.json", "--model", "claude-sonnet-4-5", "--json"]).json();
    assert_eq!(count["api"], "converse");
    assert!((3000..5500).contains(&count["total"].as_u64().unwrap()), "the image is no text: {count}");
}

#[test]
fn a_text_document_counts_by_its_length_and_a_recording_keeps_its_model() {
    let count = |lines: usize| {
        let document =
            json!({"name": "a", "format": "txt", "source": {"bytes": "T25lIGxpbmUgb2YgdGV4dC4K".repeat(lines)}});
        let request = json!({"model": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"document": document}]}]});
        let recording = json!({"pleat_recording": 1, "api": "converse", "request": request});
        Home::new().with("a.json", recording.to_string()).run(&["count", "--json", "a.json"]).json()
    };
    let [short, long] = [1, 100].map(count);
    assert_eq!(short["model"], "amazon.nova-pro-v1:0");
    assert_eq!([&short["sections"]["attachments"], &long["sections"]["attachments"]], [7, 601]);
}
