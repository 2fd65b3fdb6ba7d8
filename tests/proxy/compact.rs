//! `pleat compact`

use crate::support::*;

#[test]
fn it_prints_what_the_server_sends() {
    for api in APIS {
        let (provider, request) = (Strict::new(5000).start(), Agent::after(api, 30, 300).request());
        let pleat = Pleat::new(&provider, &["--cache-marks", "off"]);
        pleat.ok(api, &request);
        let ran = finish(&mut Home::new().command(&["compact", "--window", "5000"]), request.to_string().as_bytes());
        assert_eq!((ran.json(), pleat.cuts()), (provider.last().json(), 1), "{api:?}");
        assert_has(&ran.err, &["cut from about"]);
    }
}

#[test]
fn a_request_that_fits_comes_out_as_it_went_in() {
    let request = format!("{:#}", Agent::after(Api::Chat, 3, 300).request());
    let home = Home::new().with("request.json", &request);
    assert_eq!(home.run(&["compact", "request.json", "--window", "32k"]).out, request);
    assert_has(&home.run(&["compact", "request.json"]).err, &["not cut", "--window"]);
}

#[test]
fn it_refuses_what_it_cannot_do_and_a_command_that_only_lies_in_the_folder() {
    let home = Home::new().with("request.json", Agent::after(Api::Chat, 30, 300).request().to_string());
    home.run(&["compact", "request.json", "--strategy", "summarize"]).fails_with(&["needs a model"]);
    let mut too_long = Agent::after(Api::Messages, 1, 10).request();
    too_long["system"] = words(0, 3000).into();
    let ran = finish(&mut home.command(&["compact", "--window", "2000"]), too_long.to_string().as_bytes());
    assert_eq!((ran.code, ran.err.contains("over the limit of 2,000")), (Some(1), true), "{}", ran.err);
    finish(&mut home.command(&["compact"]), b"{\"model\": \"m\"}").fails_with(&["not a request", "messages"]);
}
