//! `/me`: a client's own spend, limits and conversations. The client is identified only by its key.

use std::sync::Arc;

use http::{HeaderMap, Method, Response, header, request};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};

use super::access::{Caller, offered_keys};
use super::admin::Admin;
use super::admission::Admission;
use super::body::Body;
use super::error::Rejection;
use super::headers::{label, text};
use super::login;
use super::page_response::{as_json, as_response, login_page, redirect};
use super::peer::Peer;
use super::settings::Settings;
use crate::config::{Client, Secret, is_client_key};
use crate::runtime::off_io_thread;
use crate::spend::budgets;
use crate::spend::status::{SessionReport, Status};
use crate::ui::{self, Visitor};

pub const ME_PATH: &str = "/me";

/// The answer to `/me?only=status`, which `pleat status` reads. With `session`, it has that session's figures.
#[derive(Serialize, Deserialize)]
pub struct OwnStatus {
    pub client: String,
    pub status: Status,
}

pub async fn respond(
    admin: &Admin,
    admission: Admission<'_>,
    peer: &Peer,
    request: request::Parts,
    incoming: Incoming,
) -> Result<Response<Body>, Rejection> {
    let request::Parts { method, uri, version, mut headers, .. } = request;
    let query = uri.query().unwrap_or_default();
    let accepts = text(&headers, "accept");
    let (is_browser, wants_json) = (accepts.contains("text/html"), accepts.contains("json"));
    let is_form = method == Method::POST;
    let typed = if is_form { login::token_in_form(&admission.settings.get().config, incoming).await } else { None };
    let mut offered = offered_keys(&headers);
    offered.extend(typed.as_ref().map(String::as_bytes).filter(|key| is_client_key(key)).map(Secret::of));
    let settings = admission.keys.settings_for(&offered).await?;
    let in_cookie = login::key_of_cookie(&headers, &settings.roster);
    let mut caller = Caller { peer, version, headers: &mut headers };
    caller.check_origin()?;
    let login = match &typed {
        Some(key) => with_key(&caller, &settings, Some(Secret::of(key.as_bytes()))),
        // Posting the form without a key logs out.
        None if is_form => return Ok(logged_in(&settings, &headers, query, None)),
        None => match caller.named_client(&settings)? {
            Some(login) => Ok(login),
            None => with_key(&caller, &settings, in_cookie.clone()),
        },
    };
    let (client, key) = match login {
        Ok((client, key)) if is_form => return Ok(logged_in(&settings, &headers, query, Some((&client.name, &key)))),
        Ok(login) => login,
        Err(rejection) if is_browser => {
            let has_tried = is_form || in_cookie.is_some();
            if has_tried {
                admission.report(&rejection, false);
            }
            return login_page(ui::client_login(has_tried.then_some(&*rejection.message)));
        }
        Err(rejection) => return Err(rejection),
    };
    let parameter =
        |name: &str| form_urlencoded::parse(query.as_bytes()).find(|it| it.0 == name).and_then(|it| label(&it.1));
    let answer = off_io_thread(async {
        let sources = admin.sources(&settings).await;
        if parameter("only").as_deref() == Some("status") {
            return Ok(as_json(&own_status(&sources, &client, parameter("session")).await?));
        }
        let visitor = Visitor {
            client: &client,
            key_expires: settings.roster.expiry_of(&key),
            wants_json: wants_json && !is_browser,
        };
        ui::own_page(&visitor, query, &sources).await.map(as_response)
    });
    // The error can mention the operator's files and hosts, so only the log gets it.
    answer.await.map_err(|error: anyhow::Error| {
        tracing::warn!("cannot answer {ME_PATH}: {error:#}");
        Rejection::store_down(anyhow::anyhow!("the store is down; try again later"))
    })
}

fn with_key(caller: &Caller<'_>, settings: &Settings, key: Option<Secret>) -> Result<(Arc<Client>, Secret), Rejection> {
    let key = key.ok_or_else(|| caller.lacks_key())?;
    let client = settings.client_with(&key).ok_or_else(|| caller.unknown_key())?;
    Ok((client.map_err(|invalid| caller.invalid_key(invalid))?, key))
}

/// Sets or clears the browser's cookie, and redirects to the page so that a reload does not send the form again.
fn logged_in(settings: &Settings, request: &HeaderMap, query: &str, login: Option<(&str, &Secret)>) -> Response<Body> {
    let mut response = redirect(ME_PATH, query);
    let cookie = login::client_cookie(&settings.config, request, login);
    response.headers_mut().extend(cookie.map(|cookie| (header::SET_COOKIE, cookie)));
    response
}

async fn own_status(
    sources: &ui::PageSources<'_>,
    client: &Client,
    session: Option<String>,
) -> anyhow::Result<OwnStatus> {
    let (zone, mut connection) = (&sources.config.zone, sources.store.connect().await?);
    let tightest = budgets::of_client(&mut connection, client, session.as_deref(), zone).await?.into_iter().next();
    let status = match session {
        Some(_) => SessionReport::read(&mut connection, sources.plans, session, None, Some(&client.name)).await?.status,
        None => Status::default(),
    };
    let status = Status { limit: tightest.map(|budget| budget.figures(zone)), ..status };
    Ok(OwnStatus { client: client.name.clone(), status })
}
