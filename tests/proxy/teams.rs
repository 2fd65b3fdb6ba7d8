//! Teams: the limits that their members share, those of each member, and their lists of models and upstreams.

use crate::support::*;

const WEB: &str = "[teams.web]\ndaily_usd = 0.5\neach_daily_usd = 0.3\n";

fn statuses<const N: usize>(pleat: &Pleat, key: &str) -> [u16; N] {
    [(); N].map(|()| pleat.spend(key).status())
}

#[test]
fn members_have_their_own_limits_within_the_one_that_they_share() {
    let pleat = Pleat::for_teams(&obliging(), &format!("{WEB}[teams.data]"));
    let [ann, bo, cy] = ["ann --team web", "bo --team WEB", "cy --team data"].map(|words| pleat.add_key(words));
    assert_eq!(pleat.spend("sk-secret-caller").status(), 401);
    let left =
        |reply: Message| ["x-pleat-limit", "x-pleat-remaining-usd"].map(|it| reply.header(it).unwrap().to_owned());
    assert_eq!(
        [(); 4].map(|()| left(pleat.spend(&ann))),
        [["daily", "0.3"], ["daily", "0.2"], ["daily", "0.1"], ["daily", "0"]]
    );
    assert_has(&pleat.spend(&ann).text(), &["the daily limit of $0.30 for client 'ann' is used up"]);
    assert_eq!(left(pleat.spend(&bo)), ["team_daily", "0.2"]);
    assert_eq!(statuses(&pleat, &bo), [200, 402]);
    assert_has(&pleat.spend(&bo).text(), &["the daily limit of $0.50 for team 'web' is used up"]);
    assert_eq!(pleat.spend(&cy).header("x-pleat-limit"), None);

    assert_eq!(pleat.cents_by("team"), json!({"web": 50, "data": 10}));
    assert_eq!(pleat.report(&["--team", "web"])["total"]["denied"], 4);
    assert_dollars(pleat.metric("pleat_cost_usd_total", &[("team", "web")]), 0.5);
    assert_dollars(pleat.metric("pleat_budget_spent_usd", &[("team", "web"), ("client", "")]), 0.5);
    let page = pleat.call("GET /?team=web", &[], "").text();
    assert_has(&page, &["By team", "The team <a", "Team web", "is blocked"]);
    assert!(!page.contains(">cy<"));
    pleat.home.move_clock(86_400);
    assert_eq!(statuses(&pleat, &bo), [200]);
}

#[test]
fn a_team_passes_its_limit_by_one_request_at_most_whoever_calls_where() {
    let pleats = Pleat::for_teams(&obliging(), "[teams.web]\ndaily_usd = 1.05").with_replicas();
    let keys: Vec<String> = (0..6).map(|member| pleats[0].add_key(&format!("m{member} --team web"))).collect();
    std::thread::scope(|scope| {
        for (key, pleat) in keys.iter().cycle().zip(pleats.iter().cycle()).take(18) {
            scope.spawn(move || while pleat.spend(key).status() != 402 {});
        }
    });
    eventually("all records", || pleats[0].cents_by("team") == json!({"web": 110}));
}

#[test]
fn a_client_narrows_its_team_s_rules_and_cannot_widen_them() {
    let clients = "models = ['m', 'n']\n[clients.ann]\nteam = 'web'\nkey = 'secret-key-ann'\ndaily_usd = 9\nmodels = 'm, x'\n\
                   [clients.bo]\ndaily_usd = 0.1";
    let pleat = Pleat::for_teams(&obliging(), &[WEB, clients].concat());
    assert_has(&pleat.log(), &["[clients.ann] has no effect, because [teams.web] sets a lower one"]);
    let refusal = |model| pleat.call_as(&key_of("ann"), Api::Chat.target(), asking(Api::Chat, model, json!({}))).text();
    assert_has(&refusal("n"), &["client 'ann' may not use the model 'n'; it may use m, x"]);
    assert_has(&refusal("x"), &["team 'web' may not use the model 'x'; it may use m, n"]);
    assert_eq!(statuses(&pleat, &key_of("ann")), [200, 200, 200, 402]);
    assert_eq!(statuses(&pleat, &pleat.add_key("bo --team web")), [200, 402]);
}

#[test]
fn no_way_of_naming_a_model_gets_past_the_list() {
    let provider = Provider::easy();
    let pleat = Pleat::for_teams(&provider, "[teams.web]\nmodels = ['small-*']");
    let key = pleat.add_key("ann --team web");
    let chat = |fields: &str| format!(r#"{{{fields}, "messages": [{{"role": "user", "content": "hi"}}]}}"#);
    let calls = [
        ("POST /v1/chat/completions", chat(r#""model": "MODEL""#)),
        ("POST /v1/chat/completions", chat(r#""model": "MODEL", "model": "small-1""#)),
        ("POST /v1/chat/completions", chat(r#""model": "small-1", "Model": "MODEL""#)),
        ("POST /v1/chat/completions", chat(r#""model": "small-1", "models": ["MODEL"]"#)),
        ("POST /v1/chat/completions", r#"{"model": "MODEL", "prompt": "unread"}"#.to_owned()),
        ("POST /v1/messages", chat(r#""model": "small-1", "tools": [{"type": "advisor", "model": "MODEL"}]"#)),
        ("POST /v1/embeddings", r#"{"model": "MODEL", "input": "hi"}"#.to_owned()),
        ("POST /v1/images/generations", r#"{"model": "MODEL"}"#.to_owned()),
        ("POST /api/generate", r#"{"model": "MODEL"}"#.to_owned()),
        ("POST /openai/deployments/MODEL/chat/completions", chat(r#""model": "small-1""#)),
        ("POST /v1beta/models/MODEL:generateContent", r#"{"contents": []}"#.to_owned()),
        ("POST /v1beta/models/MODEL:embedContent", "{}".to_owned()),
        ("POST /model/MODEL/invoke", r#"{"prompt": "hi"}"#.to_owned()),
    ];
    let form = "--x\r\ncontent-disposition: form-data; name=\"model\"\r\n\r\nMODEL\r\n--x--\r\n";
    for (model, status) in [("large", 403), ("Small-2", 200)] {
        for (target, body) in &calls {
            let reply = pleat.call_as(&key, &target.replace("MODEL", model), body.replace("MODEL", model));
            assert_eq!(reply.status(), status, "{target} {body}: {}", reply.text());
        }
        let headers = [("x-api-key", &*key), ("content-type", "multipart/form-data; boundary=x")];
        assert_eq!(
            pleat.call("POST /v1/audio/transcriptions", &headers, form.replace("MODEL", model)).status(),
            status
        );
        assert_eq!(provider.posts().is_empty(), status == 403);
    }
    for unnamed in [chat(r#""n": 1"#), r#"{"model": "small-1", bad, "model": "large"}"#.to_owned()] {
        assert_has(&pleat.call_as(&key, Api::Chat.target(), unnamed).text(), &["model_not_allowed", "names no model"]);
    }
}

#[test]
fn a_client_is_shown_only_the_models_and_reaches_only_the_upstreams_that_it_may_use() {
    let provider = Provider::raw(|request, wire| {
        let (list, name, prefix) = match request.path() {
            "/v1beta/models" => ("models", "name", "models/"),
            "/api/tags" => ("models", "model", ""),
            _ => ("data", "id", ""),
        };
        wire.json(
            200,
            &json!({list: (["small-1", "large"].map(|it| json!({name: format!("{prefix}{it}")}))), "more": 1}),
        );
    });
    let config = format!(
        "[clients.free]\n[teams.web]\nmodels = ['small-*']\nupstreams = ['MAIN']\n[upstreams.other]\nurl = '{}'",
        provider.url
    );
    let pleat = Pleat::for_teams(&provider, &config);
    let [ann, free] = ["ann --team web", "free"].map(|words| pleat.add_key(words));
    for target in ["GET /v1/models", "GET /main/v1/models/", "GET /v1beta/models", "GET /api/tags"] {
        let list = pleat.call_as(&ann, target, "").json().to_string();
        assert!(list.contains("small-1") && list.contains("more") && !list.contains("large"), "{list}");
        assert_has(&pleat.call_as(&free, target, "").text(), &["large"]);
    }
    assert_eq!(
        ["small-1", "large"].map(|it| pleat.call_as(&ann, &format!("GET /v1/models/{it}"), "").status()),
        [200, 403]
    );
    let refusal = pleat.call_as(&ann, "POST /other/v1/responses", ten_cents());
    assert_has(&refusal.text(), &["team 'web' may not use the upstream 'other'; it may use MAIN"]);
    assert_eq!((refusal.status(), provider.posts().len()), (403, 0));
}

#[test]
fn past_spend_stays_with_the_team_that_it_was_made_in() {
    let pleat = Pleat::for_teams(&obliging(), &format!("{WEB}[teams.data]\ndaily_usd = 5\neach_daily_usd = 0.3"));
    let ann = pleat.add_key("ann --team web");
    assert_eq!(statuses(&pleat, &ann), [200, 200]);
    pleat.keys("move ann data");
    eventually("the move", || pleat.me(&ann, "").json()["team"] == "data");
    assert_eq!(statuses(&pleat, &ann), [200, 402], "her own limit counts the whole day");
    assert_eq!(pleat.cents_by("team"), json!({"web": 20, "data": 10}));
    assert_eq!(pleat.trips().iter().map(|trip| &trip["team"]).collect::<Vec<_>>(), ["web", "web", "data"]);
}

#[cfg(unix)]
#[test]
fn a_team_s_budget_keeps_its_spend_in_a_new_time_zone_and_its_members_go_with_it() {
    let pleat = Pleat::for_teams(&obliging(), WEB);
    let ann = pleat.add_key("ann --team web");
    assert_eq!(statuses(&pleat, &ann), [200, 200]);
    reload(&pleat, |settings| format!("time_zone = 'Pacific/Kiritimati'\n{settings}"));
    assert_dollars(pleat.metric("pleat_budget_spent_usd", &[("client", "")]), 0.2);
    reload(&pleat, |settings| settings.replace(WEB, ""));
    assert_has(&pleat.spend(&ann).text(), &["ann's team 'web' is not in the server's settings"]);
    assert_eq!(pleat.spend("sk-secret-caller").status(), 401);
}

#[test]
fn each_table_of_a_page_has_its_csv_with_the_figures_of_the_report() {
    let pleat = Pleat::for_teams(&obliging(), &format!("{WEB}[teams.data]"));
    for key in ["ann --team web", "cy --team data"].map(|words| pleat.add_key(words)) {
        pleat.call(
            Api::Responses.target(),
            &[("x-api-key", &key), ("x-pleat-project", "=1+1")],
            ten_cents().to_string(),
        );
    }
    let csv = |query: &str| pleat.call(&format!("GET {query}"), &[], "");
    let report = pleat.home.run(&["report", "--csv", "--by", "team,project", "--team", "web"]).out;
    assert_has(&report, &["web,'=1+1,1,"]);
    assert_eq!(csv("/?team=web&csv=team,project").text(), report);
    let id = pleat.trips()[0]["conversation"].take();
    for page in ["/", "/ui/conversations", &format!("/ui/conversation?id={}", id.as_str().unwrap())] {
        let html = csv(page).text().replace("&amp;", "&");
        let links: Vec<&str> =
            html.split("class=\"csv\" href=\"").skip(1).filter_map(|it| it.split('"').next()).collect();
        assert!(links.len() >= if page == "/" { 9 } else { 1 }, "{page}");
        for link in links {
            let table = csv(&format!("{}{link}", page.split('?').next().unwrap()));
            assert_eq!(
                (table.status(), table.header("content-type")),
                (200, Some("text/csv; charset=utf-8")),
                "{link}"
            );
        }
    }
    assert_has(&csv("/?csv=budgets").text(), &["\n,web,daily,0.500000000,0.100000000,0.400000000,"]);
    assert_eq!(csv("/ui/conversations?search=data&csv=conversations").text().lines().count(), 2);
    assert_eq!(["/?csv=teem", "/?csv=trips"].map(|query| csv(query).status()), [400, 400]);
}

#[test]
fn settings_that_would_shut_people_out_or_let_them_guess_are_refused() {
    let faults = [
        ("[teams.web]\nupstreams = ['opnai']", &["[teams.web]", "'opnai'", "use default"][..]),
        ("[teams.web]\n[clients.ann]\nteam = 'wbe'", &["[clients.ann]", "no team 'wbe'", "or use web"]),
        ("[teams.web]\n[teams.Web]", &["only in letter case"]),
        ("[teams.'a b']", &["no spaces"]),
        ("[teams.web]\nmodels = [4]", &["[teams.web]", "list of names"]),
        ("[teams.web]\neach_usd = 4", &["each_usd", "each_daily_usd"]),
        ("[clients.ann]\nkey = 'password'", &["[clients.ann]", "fewer than 12"]),
        ("notify = 'hooks.example/secret'", &["`notify` in", "https://"]),
    ];
    for (settings, words) in faults {
        let checked = Home::new().with("pleat.toml", settings).run(&["check", "--upstream", "openai"]);
        checked.fails_with(words);
        assert!(!checked.err.contains("password") && !checked.err.contains("secret"));
    }
}
