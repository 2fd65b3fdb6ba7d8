//! pleat's own routes: `/healthz`, `/readyz`, `/metrics` and the pages.

use http::{HeaderValue, Response, StatusCode, header, request};

use super::body::{self, Body};
use super::error::Rejection;
use super::{Proxy, access};
use crate::config::{Config, Outage};
use crate::runtime::aside;
use crate::ui::{self, Page};

/// Names in the ledger come from clients. They are escaped, and this would keep them harmless even if one were not.
const POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; \
                      img-src data:; form-action 'self'; frame-ancestors 'none'";

/// `None` for a path that is not one of these.
pub async fn respond(
    proxy: &Proxy,
    config: &Config,
    request: &request::Parts,
) -> Result<Option<Response<Body>>, Rejection> {
    let path = request.uri.path();
    if path == "/readyz" && config.store_outage == Outage::Refuse && proxy.ledger.store().probe().await.is_err() {
        return Ok(Some(body::response(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "the store is down\n")));
    } else if path == "/healthz" || path == "/readyz" {
        return Ok(Some(body::response(StatusCode::OK, "text/plain", "ok\n")));
    } else if path != "/metrics" && !ui::serves(path) {
        return Ok(None);
    }
    access::admin(config, &request.headers)?;
    let Page { status, content_type, text } = match path {
        "/metrics" => aside(metrics(proxy, config)).await,
        _ => aside(page(proxy, config, request)).await?,
    };
    let mut response = body::response(status, content_type, text);
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(Some(response))
}

async fn metrics(proxy: &Proxy, config: &Config) -> Page {
    // While the store is down, the last balances stand.
    let _ = proxy.limits.publish(config, &proxy.metrics).await;
    let text = proxy.metrics.text(proxy.ledger.store());
    Page { status: StatusCode::OK, content_type: "text/plain; version=0.0.4; charset=utf-8", text }
}

async fn page(proxy: &Proxy, config: &Config, request: &request::Parts) -> Result<Page, Rejection> {
    let scheme = if access::text(&request.headers, "x-forwarded-proto") == "https" { "https" } else { "http" };
    let origin = format!("{scheme}://{}", access::text(&request.headers, "host"));
    // A failure here is counted, and shows below if it lasts.
    let _ = proxy.ledger.flush().await;
    let sources = ui::Sources { config, store: proxy.ledger.store(), engine: &proxy.engine, notes: &proxy.notes };
    ui::page(request.uri.path(), request.uri.query().unwrap_or_default(), &origin, &sources).await.map_err(|error| {
        Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "store_down", format!("cannot read the ledger: {error:#}"))
    })
}
