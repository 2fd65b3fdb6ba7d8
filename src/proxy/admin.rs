//! pleat's own routes: `/healthz`, `/readyz`, `/metrics` and the pages.

use std::sync::Arc;

use http::{HeaderMap, Method, Response, StatusCode, header, request};
use hyper::body::Incoming;
use pleat_engine::Engine;

use super::about::{ABOUT_PATH, About, Build, Destinations, STATUS_PATH};
use super::access::Caller;
use super::body::{self, Body};
use super::error::Rejection;
use super::headers::{label, text};
use super::login;
use super::page_response::{as_json, as_response, login_page, redirect};
use super::peer::Peer;
use super::settings::Settings;
use crate::config::{Outage, Secret};
use crate::notes::Notes;
use crate::registry::Registry;
use crate::runtime::off_io_thread;
use crate::spend::Accounting;
use crate::spend::status::SessionReport;
use crate::ui::{self, Page};

const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Admin {
    pub accounting: Arc<Accounting>,
    pub engine: Arc<Engine>,
    pub models: Arc<Registry>,
    pub notes: Arc<Notes>,
    /// The run's id, if this proxy belongs to `pleat run`.
    pub run: Option<String>,
    pub build: Option<Build>,
}

pub fn serves(path: &str) -> bool {
    matches!(path, "/healthz" | "/readyz" | "/metrics" | ABOUT_PATH | STATUS_PATH | ui::SCRIPT_PATH) || ui::serves(path)
}

impl Admin {
    pub async fn respond(
        &self,
        settings: &Settings,
        peer: &Peer,
        request: request::Parts,
        incoming: Incoming,
    ) -> Result<Response<Body>, Rejection> {
        let is_unready =
            async || settings.config.store_outage == Outage::Refuse && self.accounting.store().probe().await.is_err();
        match request.uri.path() {
            "/readyz" if is_unready().await => {
                Ok(body::response(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "the store is down\n"))
            }
            "/healthz" | "/readyz" => Ok(body::response(StatusCode::OK, "text/plain", "ok\n")),
            ui::SCRIPT_PATH => Ok(as_response(ui::script())),
            _ => self.respond_if_admitted(settings, peer, request, incoming).await,
        }
    }

    async fn respond_if_admitted(
        &self,
        settings: &Settings,
        peer: &Peer,
        request: request::Parts,
        incoming: Incoming,
    ) -> Result<Response<Body>, Rejection> {
        let request::Parts { method, uri, version, mut headers, .. } = request;
        let path = uri.path();
        let (in_address, query) = login::split_off_token(uri.query().unwrap_or_default());
        let offered =
            if method == Method::POST { login::token_in_form(&settings.config, incoming).await } else { in_address };
        let offered = offered.map(|token| Secret::of(token.as_bytes()));
        let logs_in = offered.as_ref() == Some(&settings.admin_token);
        let is_browser = text(&headers, "accept").contains("text/html");
        // No reverse proxy stands in front of a run or a user's own service, so there the owner needs no token.
        let is_personal = self.run.is_some() || settings.config.service.is_some();
        let is_open_to_owner = settings.config.admin_token.is_none() || is_personal;
        let caller = Caller { peer, version, headers: &mut headers };
        let admission = match path {
            _ if logs_in => Ok(()),
            "/metrics" => caller.check_metrics(settings, is_open_to_owner),
            _ => caller.check_pages(settings, is_open_to_owner),
        };
        let may_see_names = logs_in || caller.check_pages(settings, is_open_to_owner).is_ok();
        let mut response = match admission {
            Err(rejection) if is_browser && rejection.code == Rejection::NEEDS_ADMIN_TOKEN => {
                rejection.report(&self.accounting, self.run.as_ref().map(|_| &*self.notes));
                login_page(ui::login(offered.is_some()))?
            }
            Err(rejection) => return Err(rejection),
            // Redirect, so that the token leaves the browser's address bar and a reload does not send the form again.
            Ok(()) if offered.is_some() && (is_browser || method == Method::POST) => redirect(path, &query),
            Ok(()) if path == "/metrics" => {
                let text = off_io_thread(self.accounting.metrics_text(may_see_names)).await;
                as_response(Page { status: StatusCode::OK, content_type: METRICS_TYPE, text })
            }
            Ok(()) if path == ABOUT_PATH => as_json(&About {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                build: self.build,
                is_service: settings.config.service.is_some(),
                store_is_failing: self.accounting.store().is_failing(),
                destinations: Destinations::of(&settings.config, self.accounting.store()),
            }),
            Ok(()) if path == STATUS_PATH => {
                as_json(&off_io_thread(self.session(&query)).await.map_err(Rejection::store_down)?)
            }
            Ok(()) => as_response(
                off_io_thread(self.page(settings, path, &query, &headers)).await.map_err(Rejection::store_down)?,
            ),
        };
        let cookie = login::admin_cookie(&settings.config, &headers, &settings.admin_token).filter(|_| logs_in);
        response.headers_mut().extend(cookie.map(|cookie| (header::SET_COOKIE, cookie)));
        Ok(response)
    }

    async fn page(&self, settings: &Settings, path: &str, query: &str, headers: &HeaderMap) -> anyhow::Result<Page> {
        let scheme = if login::is_secure(&settings.config, headers) { "https" } else { "http" };
        let origin = format!("{scheme}://{}", text(headers, "host"));
        ui::page(path, query, &origin, &self.sources(settings).await).await
    }

    /// Books all pending records, and returns the data sources for the pages.
    pub async fn sources<'a>(&'a self, settings: &'a Settings) -> ui::PageSources<'a> {
        let Settings { config, roster, .. } = settings;
        // The store counts its own failures, and a lasting one also fails the page's queries.
        let _ = self.accounting.ledger.flush().await;
        self.models.review_notes(config);
        let (store, plans) = (self.accounting.store(), &self.accounting.plans);
        ui::PageSources { config, roster, store, engine: &self.engine, plans, notes: &self.notes }
    }

    async fn session(&self, query: &str) -> anyhow::Result<SessionReport> {
        let named = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "session");
        let session = named.and_then(|(_, session)| label(&session));
        self.accounting.ledger.flush().await?;
        let mut connection = self.accounting.store().connect().await?;
        let mut report =
            SessionReport::read(&mut connection, &self.accounting.plans, session, self.run.as_deref(), None).await?;
        // Only a run adds its notes and denials. A server's would be about all sessions, and not this one.
        if self.run.is_some() {
            (report.status.denied, report.status.notes) = (self.accounting.tally.borrow().denied, self.notes.said());
        }
        Ok(report)
    }
}
