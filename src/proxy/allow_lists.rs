//! Enforces the lists of allowed upstreams and models that a client and its team have.

use http::StatusCode;
use pleat_wire::json::Json;
use pleat_wire::named_models;
use pleat_wire::prompt::has_too_many_values;

use super::call::Call;
use super::error::Rejection;
use super::headers::label;
use super::payload::Payload;
use super::request_body::ReceivedBody;
use crate::config::{Client, NameList, Rules};
use crate::runtime::blocking;

pub fn check_upstream(client: &Client, upstream: &str) -> Result<(), Rejection> {
    check(client, "upstream_not_allowed", "upstream", upstream, |rules| {
        rules.upstreams.as_ref().filter(|_| !rules.allows_upstream(upstream))
    })
}

pub fn check_model(client: &Client, model: &str) -> Result<(), Rejection> {
    check(client, "model_not_allowed", "model", model, |rules| {
        rules.models.as_ref().filter(|_| !rules.allows_model(model))
    })
}

/// Checks every model that a billable request names. A request that names none is rejected, because it could be for
/// any.
pub async fn check_call(call: &Call, payload: &Payload, received: &ReceivedBody) -> Result<(), Rejection> {
    if !call.client.has_model_list() {
        return Ok(());
    }
    let (mut own, further) = match (payload.request(), &received.decoded) {
        (Some(request), _) => {
            let request = request.received.object();
            (named_models::own(&request), named_models::further(&request))
        }
        (None, Some(body)) if !blocking(|| has_too_many_values(body)) => blocking(|| {
            let document = Json::new(body);
            let request = if document.is_valid() { document.object() } else { Json::default().object() };
            (named_models::own(&request), named_models::further(&request))
        }),
        (None, _) => Default::default(),
    };
    let in_form = received.form_fields(&call.headers).await?.into_iter();
    own.extend(in_form.filter(|(name, _)| name.eq_ignore_ascii_case("model")).map(|(_, model)| model));
    let models = [named_models::in_path(&call.mount, &call.path).map_or(own, |model| vec![model]), further].concat();
    if models.is_empty() {
        let message = format!(
            "{} may use only certain models, but this request names no model; name one, in a body that is valid JSON",
            call.client.name
        );
        return Err(Rejection::new(StatusCode::FORBIDDEN, "model_not_allowed", message));
    }
    models.iter().try_for_each(|model| check_model(&call.client, model))
}

/// Checks `name` against the rules of the client and of its team. `excluding` returns a list if `name` is not on it.
fn check(
    client: &Client,
    code: &'static str,
    kind: &str,
    name: &str,
    excluding: impl Fn(&Rules) -> Option<&NameList>,
) -> Result<(), Rejection> {
    let Some((team, list)) = client.rules().find_map(|(team, rules)| Some((team, excluding(rules)?))) else {
        return Ok(());
    };
    let owner = team.map_or_else(|| format!("client '{}'", client.name), |team| format!("team '{team}'"));
    let name = label(name).unwrap_or_default();
    let message = format!("{owner} may not use the {kind} '{}'; it may use {list}", name.escape_debug());
    Err(Rejection::new(StatusCode::FORBIDDEN, code, message).with_client(&client.name))
}
