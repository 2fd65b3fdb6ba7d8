//! Azure, Vertex and Bedrock have the same APIs on paths of their own. `e2e/test_harnesses.py` runs their real clients.

use base64::Engine;

use crate::support::*;

const BEDROCK: &str = "/model/us.anthropic.claude-sonnet-4-5-20250929-v1:0";
const VERTEX: &str = "/v1/projects/p/locations/us-east5/publishers/anthropic/models";
const SIGNED: (&str, &str) = (
    "authorization",
    "AWS4-HMAC-SHA256 Credential=secret-key-ann/20261226/eu-west-1/bedrock/aws4_request, Signature=0",
);

fn in_a_cloud(agent: &Agent) -> String {
    let mut request = agent.request();
    request.as_object_mut().unwrap().remove("model");
    request["anthropic_version"] = "cloud-1".into();
    request.to_string()
}

fn chunk(event: &Value) -> Vec<u8> {
    aws_frame(
        "event",
        (":event-type", "chunk"),
        &json!({"bytes": base64::prelude::BASE64_STANDARD.encode(event.to_string())}),
    )
}

#[test]
fn each_cloud_s_path_arrives_unchanged_and_names_the_model() {
    let azure = |api| Agent::after(api, 30, 300).request().to_string();
    let claude = in_a_cloud(&Agent::after(Api::Messages, 30, 300));
    let cases = [
        ("/openai/deployments/team%20a/chat/completions?api-version=1".to_owned(), azure(Api::Chat), "team a"),
        ("/openai/responses?api-version=1".to_owned(), azure(Api::Responses), "m"),
        ("/openai/v1/chat/completions".to_owned(), azure(Api::Chat), "m"),
        ("/v1/deployments/b/chat/completions".to_owned(), azure(Api::Chat), "b"),
        (format!("{VERTEX}/claude-sonnet-4-5@20250929:streamRawPredict"), claude.clone(), "claude-sonnet-4-5@20250929"),
        (format!("{BEDROCK}/invoke"), claude, &BEDROCK["/model/".len()..]),
    ];
    for (path, body, model) in cases {
        let provider = Provider::new(None, |_, wire| wire.json(200, &json!({"usage": {"input_tokens": 3000}})));
        let pleat = Pleat::new(&provider, &["--window", "8000"]);
        assert_eq!(pleat.call(&format!("POST {path}"), &[], &body).status(), 200);
        assert_eq!((provider.last().path(), pleat.cuts()), (&*path, 1));
        assert_eq!(pleat.metric("pleat_tokens_total", &[("model", model)]), 3000.0, "{path}");
        assert_eq!(pleat.total()["unpriced"], u64::from(matches!(model, "team a" | "b")));
    }
}

#[test]
fn bedrock_s_stream_is_relayed_and_read_and_an_overflow_in_it_is_retried() {
    let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 2000}}});
    let rest = [json!({"type": "message_delta", "usage": {"output_tokens": 7}}), json!({"type": "message_stop"})];
    let answer = [chunk(&start), chunk(&rest[0]), chunk(&rest[1])].concat();
    let too_long = aws_frame(
        "exception",
        (":exception-type", "validationException"),
        &json!({"message": "Input is too long for requested model."}),
    );
    let whole = answer.clone();
    let provider = Provider::new(None, move |request, wire| {
        wire.write(
            "HTTP/1.1 200 OK\r\ncontent-type: application/vnd.amazon.eventstream\r\ntransfer-encoding: chunked\r\n\r\n",
        );
        let body = if request.body.len() > 30_000 { &too_long } else { &whole };
        body.chunks(7).chain([&[][..]]).for_each(|piece| _ = wire.chunk(piece));
    });
    let pleat = Pleat::new(&provider, &[]);
    let target = format!("POST {BEDROCK}/invoke-with-response-stream");
    assert_eq!(pleat.call(&target, &[], in_a_cloud(&Agent::after(Api::Messages, 60, 300))).body, answer);
    assert_eq!((pleat.tokens(), pleat.cuts(), &pleat.total()["failed"]), ([2000, 0, 0, 7], 1, &json!(0)));
}

#[test]
fn a_summary_goes_the_same_way_and_another_maker_s_body_is_left_alone() {
    let provider =
        Provider::new(None, |_, wire| wire.json(200, &json!({"content": [{"type": "text", "text": "Notes."}]})));
    let pleat = Pleat::new(&provider, &["--window", "8000", "--strategy", "summarize", "--summary-model", "small"]);
    pleat.call(
        &format!("POST {VERTEX}/large:streamRawPredict"),
        &[],
        in_a_cloud(&Agent::after(Api::Messages, 30, 300)),
    );
    let summary = &provider.posts()[0];
    assert_eq!(summary.path(), format!("{VERTEX}/small:rawPredict"));
    assert_eq!([&summary.json()["model"], &summary.json()["anthropic_version"]], [&Value::Null, &json!("cloud-1")]);
    let other = Agent::after(Api::Messages, 30, 300).request();
    let reply = pleat.call("POST /model/amazon.nova-pro-v1:0/invoke", &[], other.to_string());
    assert_eq!((reply.header("x-pleat-bypass"), provider.last().json()), (Some("no_history"), other));
}

#[test]
fn aws_credentials_are_a_held_key() {
    let provider = Provider::easy();
    let call = |pleat: &Pleat, headers: &[(&str, &str)]| {
        pleat.call(&format!("POST {BEDROCK}/invoke"), headers, in_a_cloud(&Agent::new(Api::Messages)))
    };
    assert_has(
        &call(&Pleat::new(&provider, &[]), &[SIGNED]).text(),
        &["signed again", "AWS_ACCESS_KEY_ID", "aws_command"],
    );

    let home = || {
        let home = Home::new();
        let own = std::fs::read_to_string(home.path("env")).unwrap_or_default();
        home.with("env", own + "\nAWS_ACCESS_KEY_ID=HELD\nAWS_SECRET_ACCESS_KEY=secret")
    };
    let pleat = Pleat::at(home(), &["--upstream", &provider.url]);
    assert_eq!(call(&pleat, &[SIGNED, ("origin", "https://evil.example")]).status(), 403);
    call(&pleat, &[SIGNED, ("x-amz-security-token", "the caller's")]);
    assert_has(provider.last().header("authorization").unwrap(), &["Credential=HELD/", "/eu-west-1/bedrock/"]);
    assert_eq!(provider.last().header("x-amz-security-token"), None);
    call(&pleat, &[("authorization", "Bearer own")]);
    assert_eq!(provider.last().header("authorization"), Some("Bearer own"));

    let open = Pleat::at(home(), &["--upstream", &provider.url, "--listen", "0.0.0.0:0"]);
    assert_eq!(call(&open, &[SIGNED]).status(), 401);
    let team =
        Pleat::at(home().with("pleat.toml", "[clients.ann]\nkey = 'secret-key-ann'"), &["--upstream", &provider.url]);
    assert_eq!([call(&team, &[SIGNED]).status(), team.call("GET /v1/files", &[SIGNED], "").status()], [200, 403]);
}

#[cfg(unix)]
#[test]
fn a_key_from_a_command_is_kept_until_the_provider_refuses_it() {
    let provider =
        Provider::new(None, |request, wire| match request.header("expired") == request.header("authorization") {
            true => wire.json(401, &json!({})),
            false => wire.json(200, &json!({})),
        });
    let config = format!("[upstreams.cloud]\nurl = '{}'\nkey_command = 'cat token'", provider.url);
    let pleat = Pleat::at(Home::new().with("pleat.toml", config), &[]);
    let call = |expired| {
        pleat.call(
            &format!("POST {VERTEX}/m:rawPredict"),
            &[("expired", expired)],
            in_a_cloud(&Agent::new(Api::Messages)),
        )
    };
    assert_has(&call("").text(), &["no key for the upstream cloud", "cat", "exit status: 1"]);
    for token in ["first\r\n", "second"] {
        std::fs::write(pleat.home.path("token"), token).unwrap();
        assert_eq!((call("").status(), provider.last().header("authorization")), (200, Some("Bearer first")));
    }
    eventually("a new token", || call("Bearer first").status() == 200);
    assert_eq!(provider.last().header("authorization"), Some("Bearer second"));
}
