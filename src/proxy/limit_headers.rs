//! Reply headers that tell a client how much is left of its tightest spending limit.

use http::{HeaderMap, HeaderValue};

use super::headers::text;
use crate::runtime::timestamp;
use crate::spend::BudgetStatus;

const REMAINING: &str = "x-pleat-remaining-usd";

/// Adds the headers, unless an upstream pleat has already reported a tighter limit.
pub fn add(budget: &BudgetStatus, reply: &mut HeaderMap) {
    if text(reply, REMAINING).parse().is_ok_and(|upstream: f64| upstream < budget.left().usd()) {
        return;
    }
    let whose = if budget.account.client.is_none() { "team_" } else { "" };
    let values = [
        (REMAINING, Some(budget.left().usd().to_string())),
        ("x-pleat-limit", Some(format!("{whose}{}", budget.period()))),
        ("x-pleat-limit-usd", Some(budget.account.limit.usd().to_string())),
        ("x-pleat-limit-resets", budget.account.resets.map(|at| timestamp(at).to_string())),
    ];
    for (name, value) in values {
        reply.remove(name);
        if let Some(value) = value.and_then(|value| HeaderValue::try_from(value).ok()) {
            reply.insert(name, value);
        }
    }
}
