//! A client sees its own spend, and can neither see nor spend another's.

use crate::support::*;

const WEB: &str = "[teams.web]\ndaily_usd = 10\neach_daily_usd = 2\nsession_usd = 1\nmodels = ['m']\n";
const HTML: (&str, &str) = ("accept", "text/html");
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

/// Ann has spent ten cents and Bo thirty, both in a session of the same name. Returns their keys.
fn two_members(provider: &Provider) -> (Pleat, [String; 2]) {
    let pleat = Pleat::for_teams(provider, WEB);
    let keys = ["ann --team web", "bo --team web"].map(|words| pleat.add_key(words));
    for (key, project) in [(&keys[0], "<ann's>"), (&keys[1], "secret"), (&keys[1], "secret"), (&keys[1], "secret")] {
        let headers = [("x-api-key", &**key), ("x-pleat-project", project), ("x-pleat-session", "same")];
        assert_eq!(pleat.call(Api::Responses.target(), &headers, ten_cents().to_string()).status(), 200);
    }
    (pleat, keys)
}

#[test]
fn a_client_sees_its_spend_its_limits_and_its_conversations() {
    let (pleat, [ann, _]) = two_members(&obliging());
    let own = pleat.me(&ann, "").json();
    assert_eq!([&own["client"], &own["team"], &own["total"]["cost_usd"]], [&json!("ann"), &json!("web"), &json!(0.1)]);
    let limits = own["limits"].as_array().unwrap().iter().map(|it| json!([it["client"], it["left_usd"]]));
    assert_eq!(limits.collect::<Value>(), json!([["ann", 1.9], [null, 9.6]]));
    assert_eq!([&own["conversation_count"], &own["conversations"][0]["project"]], [&json!(1), &json!("<ann's>")]);
    let page = pleat.call("GET /me", &[("x-api-key", &ann), HTML], "").text();
    assert_has(&page, &["team web", "$1.90", "$9.60", "&lt;ann", "Up to $1.00", "<code>m</code>"]);
    assert_has(pleat.me(&ann, "?range=soon").json()["error"]["message"].as_str().unwrap(), &["for range"]);
}

#[test]
fn no_address_and_no_header_shows_another_client() {
    let (pleat, [ann, bo]) = two_members(&obliging());
    let other = pleat.me(&bo, "").json()["conversations"][0]["conversation"].as_str().unwrap().to_owned();
    let queries = [
        "",
        "client=bo",
        "client=bo&client=ann&range=all",
        "client=(none)",
        "team=web",
        "session=same",
        "search=bo",
        "csv=client,project,conversation&client=bo",
        "csv=conversations&client=bo",
        "csv=budgets&client=bo",
        "csv=tool",
        "only=status&session=same",
        &format!("csv=trips&conversation={other}"),
        &format!("csv=project&conversation={other}"),
    ];
    for (query, accept) in queries.iter().flat_map(|query| ["text/html", "application/json"].map(|it| (query, it))) {
        let headers = [("x-api-key", &*ann), ("accept", accept), ("x-pleat-client", "bo"), ("x-pleat-team", "other")];
        let text = pleat.call(&format!("GET /me?{query}"), &headers, "").text();
        let signs = ["secret", &other[..6], "$0.3", "_usd\":0.3", "0.300000000", ">bo<", "\"bo\"", "bo,"];
        assert_eq!(signs.iter().find(|sign| text.contains(*sign)), None, "{query}: {text}");
    }
    assert_eq!(pleat.me(&ann, "?only=status&session=same").json()["status"]["cost_usd"], 0.1);
    let from_afar = [("authorization", &*ann), ("x-forwarded-for", "203.0.113.9")];
    for target in
        ["/", "/?csv=client", "/metrics", "/ui/status.json?session=same", &format!("/ui/conversation?id={other}")]
    {
        assert_eq!(pleat.call(&format!("GET {target}"), &from_afar, "").status(), 401, "{target}");
    }
    assert_eq!(pleat.call("GET /me", &[], "").status(), 401, "the owner is no client");
}

#[test]
fn no_header_books_a_call_to_another_client_or_team() {
    let (pleat, [ann, _]) = two_members(&obliging());
    let of_bo = pleat.trips().pop().unwrap();
    let record = format!("{} 0", of_bo["id"].as_str().unwrap());
    let claims =
        [("x-pleat-client", "bo"), ("x-pleat-team", "other"), ("x-pleat-key", "bo"), ("x-pleat-record", &record)];
    let headers = [&claims[..], &[("x-api-key", &ann), ("x-pleat-session", "same")]].concat();
    let reply = pleat.call(Api::Responses.target(), &headers, ten_cents().to_string());
    assert_eq!([reply.header("x-pleat-limit"), reply.header("x-pleat-remaining-usd")], [Some("session"), Some("0.9")]);
    assert_eq!([pleat.cents_by("client"), pleat.cents_by("team")], [json!({"bo": 30, "ann": 20}), json!({"web": 50})]);
}

#[test]
fn a_teammate_s_stored_objects_are_out_of_reach_over_http_and_on_a_socket() {
    let provider = Provider::raw(|request, wire| match (request.header("upgrade"), request.path()) {
        (Some(_), _) => {
            let mut socket = Socket::accept(wire);
            while socket.next_frame().is_some() {
                let response = json!({"id": "resp_new", "usage": {"input_tokens": 9, "output_tokens": 1, "cost": 0.1}});
                socket.send(&json!({"type": "response.completed", "response": response}));
            }
        }
        (None, "/v1/models") => wire.json(200, &listing(Some(100_000))),
        (None, "/v1/files") => wire.json(200, &json!({"id": "file-bo"})),
        (None, _) => wire.json(200, &json!({"id": "resp_bo", "usage": {"input_tokens": 9, "output_tokens": 1}})),
    });
    let pleat = Pleat::for_teams(&provider, WEB);
    let [ann, bo] = ["ann --team web", "bo --team web"].map(|words| pleat.add_key(words));
    for target in ["POST /v1/files", "POST /v1/responses"] {
        assert_eq!(pleat.call_as(&bo, target, json!({"model": "m", "input": "hi"})).status(), 200);
    }
    for target in ["GET /v1/files/file-bo", "GET /v1/responses/resp_bo"] {
        assert_eq!([&ann, &bo].map(|key| pleat.call_as(key, target, "").status()), [403, 200], "{target}");
    }
    let mut socket = Socket::open(pleat.port, &[("authorization", &ann)]).unwrap();
    let mut ask = |fields: Value| {
        let mut frame = json!({"type": "response.create", "model": "m", "input": "hi"});
        frame.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        socket.send(&frame);
        socket.next_frame().unwrap()
    };
    let file = json!({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file-bo"}]}]});
    for fields in [file, json!({"previous_response_id": "resp_bo"}), json!({"model": "large"})] {
        assert_eq!(ask(fields.clone())["status"], 403, "{fields}");
    }
    assert_eq!(ask(json!({"client_metadata": {"authorization": bo, "x-pleat-key": bo}}))["type"], "response.completed");
    assert_eq!(pleat.cents_by("client"), json!({"ann": 10, "bo": 0}));
    pleat.keys("revoke ann");
    assert_has(&socket.next_text().unwrap(), &["401", "revoked"]);
    assert_eq!(socket.next_text(), None);
}

#[test]
fn a_browser_s_login_opens_one_page_spends_nothing_and_ends_with_its_key() {
    let provider = obliging();
    let (pleat, [ann, _]) = two_members(&provider);
    assert_has(&pleat.call("GET /me", &[HTML], "").text(), &["Your key"]);
    assert_has(&pleat.call("POST /me", &[HTML, FORM], "token=wrong").text(), &["does not know that client key"]);
    let login = format!("token=+{ann}%0A");
    assert_eq!(pleat.call("POST /me", &[HTML, FORM, ("origin", "https://other.example")], &login).status(), 403);
    let logged_in = pleat.call("POST /me?range=7d", &[HTML, FORM], &login);
    assert_eq!((logged_in.status(), logged_in.header("location")), (303, Some("./me?range=7d")));
    let cookie = logged_in.header("set-cookie").unwrap().split(';').next().unwrap();
    let with = |target: &str, cookie: &str| pleat.call(target, &[HTML, ("cookie", cookie), ("via", "1.1 nginx")], "");
    assert_has(&with("GET /me", cookie).text(), &["<h1>ann"]);
    assert_eq!(["GET /", "POST /v1/responses"].map(|target| with(target, cookie).status()), [401, 401]);
    let as_bo = format!("{}.Ym8", cookie.split('.').next().unwrap());
    assert_eq!(with("GET /me", &as_bo).status(), 401);
    pleat.call(Api::Responses.target(), &[("x-api-key", &ann), ("cookie", cookie)], ten_cents().to_string());
    assert_eq!(provider.last().header("cookie"), None);

    assert_has(with("POST /me", cookie).header("set-cookie").unwrap(), &["Max-Age=0"]);
    pleat.keys("revoke ann");
    eventually("the login ends", || with("GET /me", cookie).text().contains("has been revoked"));
}

#[test]
fn status_shows_what_is_left_on_the_team_s_server() {
    let (pleat, [ann, _]) = two_members(&obliging());
    let origin = format!("http://127.0.0.1:{}", pleat.port);
    let status = |variables: String, flags: &[&str], input: &str| {
        finish(&mut Home::new().with("env", variables).command(&[&["status"], flags].concat()), input.as_bytes())
    };
    let of_harness = format!("ANTHROPIC_BASE_URL={origin}/main\nANTHROPIC_AUTH_TOKEN={ann}");
    assert_eq!(status(of_harness.clone(), &[], "").out, "pleat: $1.90 left of your daily $2.00\n");
    let in_status_line = status(of_harness, &[], r#"{"session_id": "same"}"#).out;
    assert_has(&in_status_line, &["pleat: $0.1000 | $0.90 left of your session $1.00 |"]);
    assert_eq!(
        status(format!("PLEAT_KEY={ann}"), &["--server", &origin, "--json"], "").json()["limit"]["left_usd"],
        1.9
    );
    status("OPENAI_API_KEY=sk-own".to_owned(), &["--server", &origin], "").fails_with(&["set PLEAT_KEY"]);
    status("PLEAT_KEY=wrong".to_owned(), &["--server", &origin], "").fails_with(&["needs a client key"]);
}
