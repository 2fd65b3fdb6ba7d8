//! Builds the HTTP responses for pleat's own pages.

use http::{HeaderValue, Response, StatusCode, header};

use super::body::{self, Body};
use super::error::Rejection;
use crate::ui::Page;

/// Names in the ledger come from clients. They are escaped, and this policy is a second line of defence.
const POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; \
                      img-src data:; form-action 'self'; frame-ancestors 'none'";

pub fn as_json(value: &impl serde::Serialize) -> Response<Body> {
    as_response(Page::json(value))
}

pub fn as_response(Page { status, content_type, text }: Page) -> Response<Body> {
    let mut response = body::response(status, content_type, text);
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Redirects to a page. The address is relative, because a reverse proxy may serve the pages under its own path.
pub fn redirect(path: &str, query: &str) -> Response<Body> {
    let name = path.rsplit('/').next().unwrap_or_default();
    let location = if query.is_empty() { format!("./{name}") } else { format!("./{name}?{query}") };
    let mut response =
        as_response(Page { status: StatusCode::SEE_OTHER, content_type: "text/plain", text: String::new() });
    response.headers_mut().extend(HeaderValue::try_from(location).ok().map(|location| (header::LOCATION, location)));
    response
}

fn cannot_render(error: anyhow::Error) -> Rejection {
    Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", format!("cannot render the page: {error:#}"))
}

/// Returns the page that asks for a token or a key.
pub fn login_page(page: anyhow::Result<Page>) -> Result<Response<Body>, Rejection> {
    let mut response = as_response(page.map_err(cannot_render)?);
    // Offer the bearer scheme. With the basic scheme, a browser would cover the page with its own dialog.
    response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"pleat\""));
    Ok(response)
}
