//! A held key opens only what is the client's.

use crate::support::*;

const TEAM: &str = "[clients.ann]\nkey = 'secret-key-ann'\n[clients.bo]\nkey = 'secret-key-bo'\ndaily_usd = 5\n\
                    [clients.ops]\nkey = 'secret-key-ops'\npaths = ['/v1/files/*', 'post /v1/batches']";

/// What it makes has the id in the header `make`.
fn storing() -> Provider {
    Provider::raw(|request, wire| match request.path() {
        "/v1/models" => wire.json(200, &listing(None)),
        _ => {
            let id = request.header("make");
            let output = [json!({"type": "message", "id": id.map(|id| id.replace("resp", "msg"))})];
            wire.json(200, &json!({"id": id, "output": output, "usage": {"input_tokens": 1}}))
        }
    })
}

fn status(pleat: &Pleat, client: &str, target: &str, id: &str, body: &Value) -> u16 {
    pleat.call(target, &[("authorization", &key_of(client)), ("make", id)], body.to_string()).status()
}

#[test]
fn a_client_reaches_the_models_and_what_it_made() {
    let provider = storing();
    let mut pleat = Pleat::holding(&provider, TEAM);
    let made =
        [("POST /v1/responses", "resp_bo"), ("POST /v1/files", "file-bo"), ("POST /v1/conversations", "conv_bo")];
    for (target, id) in made {
        assert_eq!(status(&pleat, "bo", target, id, &json!({"model": "m", "input": "hi"})), 200);
    }
    pleat.restart();
    let reaches = |client, target: &&str| status(&pleat, client, target, "", &json!({}));
    let own = [
        "GET /v1/responses/resp_bo",
        "GET /v1/responses/resp_bo/input_items?limit=5",
        "POST /v1/responses/resp_bo/cancel",
        "POST /v1/conversations/conv_bo/items",
        "GET /v1/files/file-bo/content",
        "DELETE /v1/files/file-bo",
        "GET /v1/files/file-bo",
    ];
    let nobody_s = [
        "GET /v1/files",
        "DELETE /v1/files/file-team",
        "GET /v1/chat/completions",
        "DELETE /v1/models/ft:m",
        "GET /v1/organization/costs",
        "POST /v1/batches",
    ];
    let before = provider.all().len();
    own.iter().chain(&nobody_s).for_each(|target| assert_eq!(reaches("ann", target), 403, "{target}"));
    nobody_s.iter().for_each(|target| assert_eq!(reaches("bo", target), 403, "{target}"));
    assert_eq!(reaches("bo", &"GET /v1/files/file-bo/..%2Ffile-team"), 404);
    assert_eq!(provider.all().len(), before);
    own.iter().for_each(|target| assert_eq!(reaches("bo", target), 200, "{target}"));
    for target in ["GET /v1/models", "GET /v1/models/m", "POST /v1/images/generations"] {
        assert_eq!(reaches("ann", &target), 200, "{target}");
    }
    assert_has(
        &pleat.call("GET /v1/files", &[("authorization", "secret-key-ann")], "").text(),
        &["/v1/files", "`paths` under [clients.ann]"],
    );
}

#[test]
fn a_body_cannot_name_another_s_object() {
    let pleat = Pleat::holding(&storing(), TEAM);
    for (target, id) in
        [("POST /v1/responses", "resp_bo"), ("POST /v1/files", "file-bo"), ("POST /v1/conversations", "conv_bo")]
    {
        status(&pleat, "bo", target, id, &json!({"model": "m", "input": "hi"}));
    }
    let bodies = [
        json!({"model": "m", "input": "hi", "previous_response_id": "resp_bo"}),
        json!({"model": "m", "input": "hi", "conversation": "conv_bo"}),
        json!({"model": "m", "input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file-bo"}]}]}),
        json!({"model": "m", "input": "hi", "tools": [{"type": "code_interpreter", "container": {"file_ids": ["file-bo"]}}]}),
        json!({"model": "m", "input": [{"type": "item_reference", "id": "msg_bo"}]}),
        json!({"model": "m", "input": [{"id": "msg_bo"}]}),
    ];
    let items = json!({"items": bodies[2]["input"]});
    assert_eq!(["ann", "bo"].map(|client| status(&pleat, client, "POST /v1/conversations", "", &items)), [403, 200]);
    let unreadable = json!({"model": "m", "input": ["hi"], "previous_response_id": "resp_bo"});
    assert_eq!(status(&pleat, "ann", "POST /v1/responses", "", &unreadable), 403);
    for body in &bodies {
        assert_eq!(
            ["ann", "bo"].map(|client| status(&pleat, client, "POST /v1/responses", "", body)),
            [403, 200],
            "{body}"
        );
    }
    let escaped = bodies[2].to_string().replace("file_id", r"file\u005fid");
    assert_eq!(pleat.call("POST /v1/responses", &[("authorization", "secret-key-ann")], escaped).status(), 403);
    let edit = json!({"prompt": "Brighter.", "images": [{"file_id": "file-bo"}]});
    assert_eq!(["ann", "ops"].map(|client| status(&pleat, client, "POST /v1/images/edits", "", &edit)), [403, 200]);
}

#[test]
fn a_form_cannot_name_another_s_object() {
    let pleat = Pleat::holding(
        &storing(),
        &TEAM.replace("key = 'secret-key-ann'", "key = 'secret-key-ann'\npaths = ['POST /v1/containers']"),
    );
    for client in ["ann", "bo"] {
        status(&pleat, client, "POST /v1/files", &format!("file-{client}"), &json!({}));
    }
    let post = |kind: &str, body: String| {
        pleat
            .call("POST /v1/containers/c/files", &[("authorization", "secret-key-ann"), ("content-type", kind)], body)
            .status()
    };
    let multipart = "multipart/form-data; boundary=b";
    for (id, expected) in [("file-ann", 200), ("file-bo", 403)] {
        for name in ["file_id", "file_ids[]", "files[0][file_id]"] {
            let form = format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{id}\r\n--b--\r\n");
            assert_eq!(post(multipart, form), expected, "{name} {id}");
            assert_eq!(post("application/x-www-form-urlencoded", format!("{name}={id}")), expected, "{name} {id}");
        }
    }
    assert_eq!(post(multipart, "--b\r\nbroken".to_owned()), 400);
}

#[test]
fn of_what_pleat_has_never_seen_a_body_can_name_only_a_history() {
    let pleat = Pleat::holding(&storing(), TEAM);
    let file = json!([{"role": "user", "content": [{"type": "input_file", "file_id": "file-team"}]}]);
    let cases = [
        (json!({"conversation": "conv_old"}), 200),
        (json!({"input": file}), 403),
        (json!({"tools": [{"type": "file_search", "vector_store_ids": ["vs_team"]}]}), 403),
        (json!({"tools": [{"type": "code_interpreter", "container": "cntr_team"}]}), 403),
        (json!({"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}), 200),
        (json!({"previous_response_id": "resp_old"}), 200),
        (json!({"input": [{"type": "item_reference", "id": "msg_old"}]}), 200),
    ];
    for (fields, expected) in cases {
        let mut body = json!({"model": "m", "input": "hi"});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        assert_eq!(status(&pleat, "ann", "POST /v1/responses", "resp_ann", &body), expected, "{body}");
    }
    assert_eq!(
        status(&pleat, "ann", "GET /v1/responses/resp_old", "", &json!({})),
        403,
        "naming it does not make it hers"
    );
    assert_eq!(status(&pleat, "ops", "POST /v1/responses", "", &json!({"model": "m", "input": file})), 200);

    let mut agent = Agent::new(Api::Messages);
    agent.calls(&[(json!({"file_id": "file-in-a-drive", "container": "web"}), "Found.".into())]);
    assert_eq!(status(&pleat, "ann", Api::Messages.target(), "", &agent.request()), 200, "a tool's own words");
}

#[test]
fn the_config_grants_more_and_a_caller_s_own_key_opens_everything() {
    let provider = storing();
    let pleat = Pleat::holding(&provider, TEAM);
    let targets = [
        "DELETE /v1/files/file-team",
        "POST /v1/batches",
        "GET /v1/batches/batch_ops",
        "GET /v1/batches",
        "GET /v1/files_2",
    ];
    assert_eq!(targets.map(|target| status(&pleat, "ops", target, "batch_ops", &json!({}))), [200, 200, 200, 403, 403]);
    let passing = Pleat::configured(&provider, &format!("upstream = 'URL'\n{TEAM}"));
    assert_eq!(passing.call("GET /v1/files", &[("x-pleat-key", "secret-key-ann")], "").status(), 200);
}

#[test]
fn what_a_server_s_tool_stores_is_the_caller_s() {
    let result =
        json!({"type": "bash_code_execution_tool_result", "content": {"content": [{"file_id": "file_chart"}]}});
    let call = json!({"type": "code_interpreter_call", "container_id": "cntr_1"});
    let cases = [
        (Api::Messages, json!({"content": [result]}), "GET /v1/files/file_chart/content"),
        (Api::Responses, json!({"output": [call]}), "GET /v1/containers/cntr_1/files/cfile_1/content"),
    ];
    for (api, reply, target) in cases {
        let pleat = Pleat::holding(&Provider::new(None, move |_, wire| wire.json(200, &reply)), TEAM);
        status(&pleat, "bo", api.target(), "", &Agent::new(api).request());
        assert_eq!(["ann", "bo"].map(|client| status(&pleat, client, target, "", &json!({}))), [403, 404]);
    }
}
