//! Reads a reply's usage, and turns it into the lines of a bill.

use pleat_strategies::Tokens;

use crate::json::{Json, Object};
use crate::{Charge, MediaTokens, Reply, Reported, Terms, Usage};

impl Reply {
    /// The lines of the reply's bill, with the model's own first. `usage` is the reply's usage, or an estimate if it
    /// had none.
    pub fn charges(&self, usage: Usage) -> Vec<Charge> {
        let own = Charge {
            usage,
            other_model: None,
            terms: self.terms.clone(),
            media: self.media,
            web_searches: self.web_searches,
            has_unpriced_tool: self.has_unpriced_tool,
            is_waived: self.is_waived,
            reported: self.reported,
        };
        if let Some(Reported::Cost(_)) = self.reported {
            return vec![own];
        }
        let rest = usage.less(self.iterations.iter().map(|iteration| iteration.usage).sum());
        let with_terms = |iteration: &Charge| {
            // Fast mode applies only to the model that was requested.
            let is_fast = self.terms.is_fast && iteration.other_model.is_none();
            Charge { terms: Terms { is_fast, ..self.terms.clone() }, ..iteration.clone() }
        };
        let iterations = self.iterations.iter().map(with_terms);
        [Charge { usage: rest, ..own }].into_iter().chain(iterations).chain(self.tool_model.clone()).collect()
    }

    /// Reads OpenAI's two shapes of usage, in which the prompt's figure includes the cached tokens.
    pub(crate) fn read_inclusive_usage(&mut self, usage: Json<'_>) {
        let usage = usage.object();
        let total = usage.get("total_tokens").count();
        // Some embedding servers give only the total.
        let only_total = total.filter(|_| usage.fields.len() == 1);
        let Some(stated) = usage.get("prompt_tokens").or(usage.get("input_tokens")).count().or(only_total) else {
            return;
        };
        let completion = usage.get("completion_tokens").or(usage.get("output_tokens")).count().unwrap_or(0);
        let cache = CacheFigures::read(&usage);
        let cache_read = cache.read.unwrap_or(0);
        // A gateway that copies Anthropic's figures leaves the cached tokens out.
        let with_cache = stated + cache_read + cache.write;
        let is_left_out = cache_read.max(cache.write) > stated || total == Some(with_cache + completion);
        let prompt = if is_left_out { with_cache } else { stated };
        // Some gateways count the same tokens as both written and read.
        let cache_write = cache.write.min(prompt - cache_read);
        // xAI and Gemini leave reasoning out of the completion's figure, but not out of the total.
        let output = completion.max(total.unwrap_or(0).saturating_sub(prompt));
        self.reports_no_tokens = prompt + output == 0;
        if self.reports_no_tokens {
            return;
        }
        let cache_write_long = cache.write_long.min(cache_write);
        self.usage =
            Some(Usage { input: prompt - cache_read - cache_write, cache_read, cache_write, cache_write_long, output });
        self.media = media(&usage);
        self.reports_cache = cache.read.is_some();
        self.read_extras(&usage);
    }

    /// Reads the figures other than tokens that any API's usage can hold.
    pub(crate) fn read_extras(&mut self, usage: &Object<'_>) {
        self.terms.read(usage);
        let uses = |tool: &str| usage.get("server_tool_use").get(tool).count().unwrap_or(0);
        self.web_searches = self.web_searches.max(uses("web_search_requests"));
        // Code execution is billed by the hour, so the reply does not show its cost.
        self.has_unpriced_tool |= uses("code_execution_requests") > 0;
        self.reported = reported(usage).or(self.reported);
    }
}

struct CacheFigures {
    read: Option<Tokens>,
    write: Tokens,
    write_long: Tokens,
}

impl CacheFigures {
    /// Reads the cached tokens from a usage. Gateways put them in different fields, and some leave a zero in the
    /// standard one.
    fn read(usage: &Object<'_>) -> Self {
        let details = usage.get("prompt_tokens_details").or(usage.get("input_tokens_details")).object();
        let places =
            |names: &'static [&'static str]| names.iter().flat_map(|name| [details.get(name), usage.get(name)]);
        let largest = |names| places(names).filter_map(Json::count).max();
        let lifetimes = places(&["cache_write_tokens_details", "cache_creation_token_details", "cache_creation"]);
        let long = lifetimes.filter_map(|it| it.get("ttl_12h_tokens").or(it.get("ephemeral_1h_input_tokens")).count());
        Self {
            read: largest(&[
                "cached_tokens",
                "cache_read_input_tokens",
                "prompt_cache_hit_tokens",
                "num_cached_tokens",
            ]),
            write: largest(&["cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens"])
                .unwrap_or(0),
            write_long: long.max().unwrap_or(0),
        }
    }
}

fn media(usage: &Object<'_>) -> MediaTokens {
    let prompt = usage.get("prompt_tokens_details").or(usage.get("input_tokens_details"));
    let output = usage.get("completion_tokens_details").or(usage.get("output_tokens_details"));
    let tokens = |details: Json<'_>, name: &str| details.get(name).count().unwrap_or(0);
    let audio_cache_read = tokens(prompt.get("cached_tokens_details"), "audio_tokens");
    MediaTokens {
        audio_input: tokens(prompt, "audio_tokens").saturating_sub(audio_cache_read),
        audio_cache_read,
        audio_output: tokens(output, "audio_tokens"),
        image_output: tokens(output, "image_tokens"),
    }
}

fn reported(usage: &Object<'_>) -> Option<Reported> {
    let in_ticks = usage.get("cost_in_usd_ticks").number().map(|ticks| ticks / 1e10);
    let cost = usage.get("cost").number().or(in_ticks)?;
    if !usage.get("is_byok").is_true() {
        return Some(Reported::Cost(cost));
    }
    let billed_apart = usage.get("cost_details").get("upstream_inference_cost").number().filter(|&usd| usd > 0.0);
    Some(billed_apart.map_or(Reported::Fee(cost), |usd| Reported::Cost(cost + usd)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Input, cache read, cache write and output.
    fn kinds(usage: &str) -> Option<[Tokens; 4]> {
        let mut reply = Reply::default();
        reply.read_inclusive_usage(Json::new(usage.as_bytes()));
        reply.usage.map(|usage| [usage.input, usage.cache_read, usage.cache_write, usage.output])
    }

    #[test]
    fn each_token_is_counted_once_however_a_gateway_reports_it() {
        let inclusive = r#"{"prompt_tokens":100,"completion_tokens":5,"prompt_tokens_details":{"cached_tokens":80}}"#;
        assert_eq!(kinds(inclusive), Some([20, 80, 0, 5]));
        assert_eq!(
            kinds(r#"{"prompt_tokens":20,"completion_tokens":5,"cache_read_input_tokens":80}"#),
            Some([20, 80, 0, 5])
        );
        assert_eq!(kinds(r#"{"prompt_tokens":20,"completion_tokens":5,"total_tokens":60}"#), Some([20, 0, 0, 40]));
        assert_eq!(kinds(r#"{"prompt_tokens":0,"completion_tokens":0}"#), None);
    }
}
