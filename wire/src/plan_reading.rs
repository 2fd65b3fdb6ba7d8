//! Reads how much of a subscription's usage windows is used, from the headers of Claude's and Codex's replies.

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::subscription::{CHATGPT_ACCOUNT, text};
use crate::time::{DAY, Millis, SECOND};

const CLAUDE_PREFIX: &str = "anthropic-ratelimit-unified-";
/// The provider chooses the windows' names, so their number and length are limited here.
const MAX_WINDOWS: usize = 8;
const MAX_NAME: usize = 40;
/// A figure beyond these limits is ignored as a mistake, such as a percentage in place of a fraction.
const MAX_USED: f64 = 3.0;
const MAX_WINDOW: Millis = 400 * DAY;

/// A reply's report on its subscription. It is stored with the round-trip.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlanReading {
    /// `claude` or `codex`.
    pub plan: String,
    /// A short hash that distinguishes a user's accounts. It is empty if nothing names the account.
    pub account: String,
    pub windows: Vec<PlanWindow>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlanWindow {
    /// The window's length, such as `5h` or `7d`, plus the provider's label if the limit covers only some models.
    pub name: String,
    /// The share of the whole account's allowance that is used. It can exceed 1.
    pub used: f64,
    pub resets_at: Millis,
}

impl PlanReading {
    /// Reads the headers. Returns `None` if they name no plausible window. `in_body` is the account named in the
    /// request's body, which is used if a gateway has removed the provider's own header.
    pub fn of(request: &HeaderMap, in_body: Option<&str>, reply: &HeaderMap, now: Millis) -> Option<Self> {
        let reading = |plan: &str, account: &str, window: fn(&HeaderMap, &str) -> Option<PlanWindow>| {
            let makes_sense = |window: &PlanWindow| {
                let is_ahead = (now..now.saturating_add(MAX_WINDOW)).contains(&window.resets_at);
                is_ahead && (0.0..=MAX_USED).contains(&window.used) && window.name.len() <= MAX_NAME
            };
            let named = reply.keys().filter_map(|name| window(reply, name.as_str()));
            let windows: Vec<PlanWindow> = named.filter(makes_sense).take(MAX_WINDOWS).collect();
            (!windows.is_empty()).then(|| Self { plan: plan.to_owned(), account: short_hash(account), windows })
        };
        let organization = Some(text(reply, "anthropic-organization-id")).filter(|id| !id.is_empty());
        reading("claude", organization.or(in_body).unwrap_or_default(), claude_window)
            .or_else(|| reading("codex", text(request, CHATGPT_ACCOUNT), codex_window))
    }
}

fn claude_window(headers: &HeaderMap, header: &str) -> Option<PlanWindow> {
    let name = header.strip_prefix(CLAUDE_PREFIX)?.strip_suffix("-utilization").filter(|&name| name != "overage")?;
    Some(PlanWindow {
        name: name.to_owned(),
        used: number(headers, header)?,
        resets_at: time(headers, &format!("{CLAUDE_PREFIX}{name}-reset"))?,
    })
}

fn codex_window(headers: &HeaderMap, header: &str) -> Option<PlanWindow> {
    let stem = header.strip_suffix("-used-percent")?;
    let limit = ["-primary", "-secondary"].iter().find_map(|rank| stem.strip_prefix("x-")?.strip_suffix(rank))?;
    let length = match number(headers, &format!("{stem}-window-minutes"))? as u64 {
        0 => return None,
        minutes if minutes % (24 * 60) == 0 => format!("{}d", minutes / (24 * 60)),
        minutes if minutes % 60 == 0 => format!("{}h", minutes / 60),
        minutes => format!("{minutes}m"),
    };
    Some(PlanWindow {
        name: if limit == "codex" { length } else { format!("{length}_{}", limit.trim_start_matches("codex-")) },
        used: number(headers, header)? / 100.0,
        resets_at: time(headers, &format!("{stem}-reset-at"))?,
    })
}

fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    text(headers, name).parse().ok()
}

fn time(headers: &HeaderMap, name: &str) -> Option<Millis> {
    Some((number(headers, name)? * SECOND as f64) as Millis)
}

fn short_hash(account: &str) -> String {
    if account.is_empty() { String::new() } else { format!("{:.6}", blake3::hash(account.as_bytes()).to_hex()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each window's name, its use in percent and its reset in seconds, when it is 100 seconds past the epoch.
    fn windows(prefix: &str, headers: &str) -> Vec<(String, i64, i64)> {
        let pairs = headers.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let reply = pairs.map(|(name, value)| (format!("{prefix}{name}").parse().unwrap(), value.parse().unwrap()));
        let reading = PlanReading::of(&HeaderMap::new(), None, &reply.collect(), 100 * SECOND);
        let windows = reading.into_iter().flat_map(|reading| reading.windows);
        windows.map(|it| (it.name, (it.used * 100.0).round() as i64, it.resets_at / SECOND)).collect()
    }

    #[test]
    fn claude_s_windows_are_read_by_any_name_and_extra_usage_is_none() {
        let headers = "5h-utilization=1.02 5h-reset=500 7d_oi-utilization=0.3 7d_oi-reset=900 \
                       overage-utilization=0.1 overage-reset=900";
        assert_eq!(windows(CLAUDE_PREFIX, headers), [("5h".into(), 102, 500), ("7d_oi".into(), 30, 900)]);
    }

    #[test]
    fn codex_s_windows_are_named_by_their_length() {
        let headers = "codex-primary-used-percent=12.0 codex-primary-window-minutes=10080 codex-primary-reset-at=500 \
                       spark-secondary-used-percent=7 spark-secondary-window-minutes=300 spark-secondary-reset-at=600";
        assert_eq!(windows("x-", headers), [("7d".into(), 12, 500), ("5h_spark".into(), 7, 600)]);
    }

    #[test]
    fn an_odd_or_missing_figure_costs_only_its_window() {
        let odd =
            [("NaN", "500"), ("-1", "500"), ("42", "500"), ("0.5", "soon"), ("0.5", "1e30"), ("0.5", "5"), ("", "")];
        for (used, reset) in odd {
            let headers = format!("5h-utilization={used} 5h-reset={reset} 7d-utilization=0.2 7d-reset=900");
            assert_eq!(windows(CLAUDE_PREFIX, &headers), [("7d".into(), 20, 900)], "{used} {reset}");
        }
    }
}
