//! Every kind of call, from several clients at once: the ledger equals the provider's own bill, and limits hold.
//!
//! Under `PLEAT_TEST_POSTGRES` three replicas share the calls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;
use proptest::strategy::ValueTree;

use crate::support::*;

/// Each client's daily limit. The last is never reached.
const CLIENTS: [(&str, f64); 3] = [("ann", 3.0), ("bo", 6.0), ("cy", 1000.0)];
const WORKERS_PER_CLIENT: usize = 4;
const CALLS_PER_WORKER: usize = 25;
const CAP: u64 = 8000;

#[derive(Debug, Clone, Copy, PartialEq, strum::VariantArray)]
enum Kind {
    Choices,
    Priority,
    GatewayCache,
    OwnKeyAtGateway,
    Fast,
    Advised,
    RegionalSearch,
    LongCache,
    Chained,
    Background,
    BackgroundUnfetched,
    LeavesAtFinish,
    Embedding,
    LegacyCompletion,
}

/// What the provider has billed each client, call by call.
type Bills = Arc<Mutex<HashMap<String, Vec<f64>>>>;

/// The path, the request, the reply's usage, and the bill in millionths of a dollar by the providers' price lists.
fn call_of(kind: Kind, output: u64) -> (&'static str, Value, Value, f64) {
    let chat = |model: &str| json!({"model": model, "max_tokens": CAP, "messages": [{"role": "user", "content": words(1, 100)}]});
    let responses = |model: &str| json!({"model": model, "max_output_tokens": CAP, "input": words(1, 100)});
    let plus = |mut base: Value, more: Value| {
        base.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        base
    };
    let usage = |more: Value| plus(json!({"input_tokens": 100, "output_tokens": output}), more);
    let tokens = |input_price: f64, output_price: f64| 100.0 * input_price + output as f64 * output_price;
    let advice =
        json!({"type": "advisor_message", "model": "claude-fable-5", "input_tokens": 100, "output_tokens": 10});
    let long_write = json!({"cache_write_tokens": 100, "cache_write_tokens_details": {"ttl_12h_tokens": 100}});
    match kind {
        Kind::Choices => (
            "chat/completions",
            plus(chat("m"), json!({"n": 4})),
            usage(json!({"output_tokens": 4 * output})),
            tokens(3.0, 60.0),
        ),
        Kind::Priority => (
            "responses",
            plus(responses("gpt-5"), json!({"service_tier": "priority"})),
            usage(json!({})),
            tokens(2.5, 20.0),
        ),
        Kind::GatewayCache => {
            ("chat/completions", chat("m"), usage(json!({"cache_read_input_tokens": 100})), tokens(0.3, 15.0))
        }
        Kind::OwnKeyAtGateway => {
            ("messages", chat("m"), usage(json!({"is_byok": true, "cost": 0.00001})), tokens(3.0, 15.0) + 10.0)
        }
        Kind::Fast => (
            "messages",
            plus(chat("claude-opus-5"), json!({"speed": "fast"})),
            usage(json!({"speed": "fast"})),
            tokens(10.0, 50.0),
        ),
        Kind::Advised => {
            let iterations = json!({"iterations": [usage(json!({"type": "message"})), advice]});
            ("messages", chat("claude-sonnet-5"), usage(iterations), tokens(2.0, 10.0) + 1500.0)
        }
        Kind::RegionalSearch => {
            let extras = json!({"inference_geo": "us", "server_tool_use": {"web_search_requests": 1}});
            (
                "messages",
                plus(chat("claude-opus-5"), json!({"inference_geo": "us"})),
                usage(extras),
                tokens(5.5, 27.5) + 10_000.0,
            )
        }
        Kind::LongCache => (
            "responses",
            responses("gpt-6.2-sol"),
            usage(json!({"input_tokens_details": long_write})),
            tokens(5.0, 10.0),
        ),
        Kind::Chained => ("responses", responses("m"), usage(json!({})), tokens(3.0, 15.0)),
        Kind::Background | Kind::BackgroundUnfetched => {
            ("responses", plus(responses("m"), json!({"background": true})), usage(json!({})), tokens(3.0, 15.0))
        }
        Kind::LeavesAtFinish => {
            ("chat/completions", plus(chat("m"), json!({"stream": true})), usage(json!({})), tokens(3.0, 15.0))
        }
        Kind::Embedding => (
            "embeddings",
            json!({"model": "text-embedding-3-small", "input": words(1, 100)}),
            json!({"prompt_tokens": 100}),
            2.0,
        ),
        Kind::LegacyCompletion => (
            "completions",
            json!({"model": "m", "prompt": words(1, 100), "max_tokens": CAP}),
            usage(json!({})),
            tokens(3.0, 15.0),
        ),
    }
}

/// The request's field `script` says whom to bill, and what to answer.
fn provider(bills: Bills) -> Provider {
    let stored: Mutex<HashMap<String, Value>> = Mutex::default();
    Provider::raw(move |request, wire| {
        if request.first_line.starts_with("GET") {
            let found = stored.lock().unwrap().get(request.path().rsplit('/').next().unwrap()).cloned();
            return wire.json(200, &found.unwrap_or_else(|| listing(Some(100_000))));
        }
        let request = request.json();
        let script = &request["script"];
        let client = script["client"].as_str().unwrap().to_owned();
        bills.lock().unwrap().entry(client).or_default().push(script["usd"].as_f64().unwrap());
        let reply = json!({"id": script["id"], "status": "completed", "service_tier": request["service_tier"], "usage": script["usage"]});
        std::thread::sleep(Duration::from_millis(20));
        if request["background"] == true {
            stored.lock().unwrap().insert(script["id"].as_str().unwrap().to_owned(), reply);
            wire.json(200, &json!({"id": script["id"], "status": "queued"}));
        } else if request["stream"] == true {
            wire.start_stream();
            wire.chunk(events(&[json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]})]));
            std::thread::sleep(Duration::from_millis(50));
            wire.chunk(events(&[reply, json!("[DONE]")]));
            wire.chunk("");
        } else {
            wire.json(200, &reply);
        }
    })
}

/// Returns whether a limit stopped it.
fn work(replicas: &[Pleat], client: &str, worker: usize, calls: &[(Kind, u64)]) -> bool {
    let key = key_of(client);
    let key = [("authorization", &*key)];
    let mut last_link = Value::Null;
    for (number, &(kind, output)) in calls.iter().enumerate() {
        let (path, mut request, usage, millionths) = call_of(kind, output);
        let id = format!("resp_{worker}_{number}");
        request["script"] = json!({"client": client, "id": id, "usage": usage, "usd": millionths / 1e6});
        if kind == Kind::Chained {
            request["previous_response_id"] = std::mem::replace(&mut last_link, id.clone().into());
        }
        let replica = |offset: usize| &replicas[(worker + number + offset) % replicas.len()];
        let mut wire = replica(0).open(&format!("POST /v1/{path}"), &key, request.to_string());
        let status = if kind == Kind::LeavesAtFinish { wire.head() } else { wire.read() }.unwrap().status();
        match (status, kind) {
            (402, _) => return true,
            (200, Kind::LeavesAtFinish) => _ = wire.read_until("stop"),
            (200, Kind::Background) => {
                assert_eq!(replica(1).call(&format!("GET /v1/responses/{id}"), &key, "").status(), 200)
            }
            _ => assert_eq!(status, 200, "{kind:?}"),
        }
    }
    false
}

#[test]
fn the_ledger_equals_the_bill_and_no_limit_is_passed_by_more_than_one_call() {
    let bills = Bills::default();
    let config = CLIENTS
        .map(|(name, limit)| format!("[clients.{name}]\nkey = 'secret-key-{name}'\ndaily_usd = {limit}\n"))
        .concat();
    let replicas = Pleat::holding(&provider(bills.clone()), &config).with_replicas();
    let mut runner = seeded_runner(1, 13);
    let any_calls = prop::collection::vec(
        (prop::sample::select(<Kind as strum::VariantArray>::VARIANTS), CAP / 2..CAP * 9 / 10),
        CALLS_PER_WORKER,
    );
    std::thread::scope(|scope| {
        for worker in 0..CLIENTS.len() * WORKERS_PER_CLIENT {
            let (client, limit) = CLIENTS[worker % CLIENTS.len()];
            let calls = any_calls.new_tree(&mut runner).unwrap().current();
            let replicas = &replicas;
            scope.spawn(move || assert!(!work(replicas, client, worker, &calls) || limit < 1000.0));
        }
    });

    let bills = bills.lock().unwrap().clone();
    eventually("every call is settled", || {
        let total = replicas[0].total();
        total["round_trips"] == bills.values().map(Vec::len).sum::<usize>() && total["estimated"] == 0
    });
    let rows = replicas[0].report(&["--by", "client"])["rows"].take();
    for (client, limit) in CLIENTS {
        let billed: f64 = bills[client].iter().sum();
        let dearest = bills[client].iter().copied().fold(0.0, f64::max);
        let row = rows.as_array().unwrap().iter().find(|row| row["name"] == client).unwrap();
        println!(
            "{client}: {} calls, ${billed:.6} billed, ${} booked, a limit of ${limit}",
            bills[client].len(),
            row["cost_usd"]
        );
        assert_dollars(row["cost_usd"].as_f64().unwrap(), billed);
        assert!(billed <= limit + dearest && (billed >= limit || limit == 1000.0), "{client} was billed ${billed}");
    }
    assert_dollars(replicas.iter().map(|replica| replica.metric("pleat_store_faults_total", &[])).sum(), 0.0);
}
