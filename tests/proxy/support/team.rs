//! A server's operator and its clients.

use serde_json::json;

use super::{Api, Message, Pleat, Provider, Value, asking};

/// A request for which [`super::obliging`] bills ten cents, and which reserves about as much.
pub fn ten_cents() -> Value {
    let usage = json!({"input_tokens": 9, "output_tokens": 1, "cost": 0.1});
    let mut request = asking(Api::Responses, "m", json!({"status": "completed", "usage": usage}));
    request["max_output_tokens"] = 6700.into();
    request
}

impl Pleat {
    /// It holds the provider's key, and goes by a clock that the test moves.
    pub fn for_teams(provider: &Provider, config: &str) -> Self {
        let upstream = format!("\n[upstreams.main]\nurl = '{}'\nkey_file = 'key'\n", provider.url);
        let home = super::Home::new().with_clock().with("pleat.toml", config.to_owned() + &upstream);
        // The tests begin at noon, so that no limit resets under them.
        let seconds = jiff::Timestamp::now().as_second();
        home.move_clock(86_400 * 3 / 2 - seconds % 86_400);
        Self::at(home.with("key", "sk-held"), &["--upstream", "main"])
    }

    /// Runs `pleat keys` with these words, and returns what it has said.
    #[track_caller]
    pub fn keys(&self, words: &str) -> String {
        let ran = self.try_keys(words);
        assert_eq!(ran.code, Some(0), "{}", ran.err);
        ran.err
    }

    pub fn try_keys(&self, words: &str) -> super::Ran {
        self.home.run(&["keys"].into_iter().chain(words.split(' ')).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn add_key(&self, words: &str) -> String {
        let ran = self.try_keys(&format!("add {words}"));
        ran.out.strip_suffix('\n').unwrap_or_else(|| panic!("{}", ran.err)).to_owned()
    }

    pub fn call_as(&self, key: &str, target: &str, body: impl ToString) -> Message {
        self.call(target, &[("authorization", &format!("Bearer {key}"))], body.to_string())
    }

    pub fn spend(&self, key: &str) -> Message {
        self.call_as(key, Api::Responses.target(), ten_cents())
    }

    pub fn me(&self, key: &str, query: &str) -> Message {
        self.call(&format!("GET /me{query}"), &[("x-api-key", key), ("accept", "application/json")], "")
    }

    /// What has been spent under each name of a dimension, in cents.
    pub fn cents_by(&self, dimension: &str) -> Value {
        let rows = self.report(&["--by", dimension])["rows"].take();
        let cents = |row: &Value| (row["cost_usd"].as_f64().unwrap() * 100.0).round() as i64;
        rows.as_array().unwrap().iter().map(|row| (row["name"].as_str().unwrap(), cents(row))).collect()
    }
}
