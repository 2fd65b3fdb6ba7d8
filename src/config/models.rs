//! The operator's settings for models: `[models]`, and the upstreams' discounts.

use super::file::{self, File};
use pleat_engine::models::{ModelSettings, spellings};
use pleat_wire::Billing;
use pleat_wire::prices::Rate;
use pleat_wire::tariff::OwnPrices;

pub(super) struct ModelTable {
    rows: Vec<ModelRow>,
    /// The settings of the models that the file does not name.
    any_model: ModelSettings,
    /// The discount of each upstream, by its address without `/v1`.
    discounts: Vec<(String, f64)>,
    /// The billing of each upstream that has it set, by the same address.
    billings: Vec<(String, Billing)>,
}

struct ModelRow {
    pattern: String,
    settings: ModelSettings,
    discount: Option<f64>,
}

impl ModelTable {
    pub fn new(file: &File) -> Self {
        let tokenizer = file.flags.tokenizer.clone();
        let any_model = ModelSettings { window: file.flags.window, tokenizer, ..ModelSettings::default() };
        let row = |(name, entry): (&String, &file::ModelEntry)| {
            if name.trim_end_matches('*').contains('*') {
                tracing::warn!("[models.\"{name}\"] matches no model: a * works only at the end of a name");
            }
            let rates = [entry.input, entry.output, entry.cache_read, entry.cache_write, entry.cache_write_long];
            let folder = |name: &String| Some(file::resolve(&file.folder, name.as_ref())).filter(|path| path.exists());
            let tokenizer = entry
                .tokenizer
                .as_ref()
                .map(|name| folder(name).map_or(name.clone(), |path| path.display().to_string()));
            let settings = ModelSettings {
                window: entry.window.or(any_model.window),
                max_output: entry.max_output,
                prices: OwnPrices { rates: rates.map(|usd| usd.map(Rate::per_million)), discount: 0.0 },
                tokenizer: tokenizer.or(any_model.tokenizer.clone()),
                chat_template: entry.chat_template.as_deref().map(|path| file::resolve(&file.folder, path)),
            };
            ModelRow { pattern: name.to_ascii_lowercase(), settings, discount: entry.discount }
        };
        let discount = |entry: &file::UpstreamEntry| Some((root_of(&entry.url)?, entry.discount?));
        let discounts = file.upstreams.values().chain(&file.replaced_upstreams).filter_map(discount).collect();
        let billing = |entry: &file::UpstreamEntry| Some((root_of(&entry.url)?, entry.billing?));
        let billings = file.upstreams.values().chain(&file.replaced_upstreams).filter_map(billing).collect();
        Self { rows: file.models.iter().map(row).collect(), any_model, discounts, billings }
    }

    /// The exact names of the models for which the operator has set any price.
    pub fn priced_names(&self) -> impl Iterator<Item = &str> {
        let is_priced = |row: &&ModelRow| row.settings.prices.has_rates() && !row.pattern.contains('*');
        self.rows.iter().filter(is_priced).map(|row| &*row.pattern)
    }

    pub fn billing_at(&self, address: &str) -> Option<Billing> {
        self.billings.iter().find(|(root, _)| Some(root) == root_of(address).as_ref()).map(|&(_, billing)| billing)
    }

    /// Returns a model's settings from the row with its exact name, or else from the longest pattern ending in `*` that
    /// matches. The discount comes from the best row that has one, also matching the name without its date, or else
    /// from the upstream.
    pub fn settings(&self, name: &str, address: &str) -> ModelSettings {
        let name = name.to_ascii_lowercase();
        let matches =
            |row: &&ModelRow| row.pattern.strip_suffix('*').map_or(row.pattern == name, |it| name.starts_with(it));
        let mut rows: Vec<&ModelRow> = self.rows.iter().filter(matches).collect();
        rows.sort_by_key(|row| std::cmp::Reverse((row.pattern == name, row.pattern.len())));
        let discount_of = |spelling: &String| self.rows.iter().find(|row| row.pattern == *spelling)?.discount;
        let by_spelling = spellings(&name).iter().find_map(discount_of);
        let root = root_of(address);
        let of_upstream =
            self.discounts.iter().find(|(other, _)| Some(other) == root.as_ref()).map(|(_, share)| *share);
        let mut settings = rows.first().map_or(&self.any_model, |row| &row.settings).clone();
        settings.prices.discount =
            by_spelling.or(rows.iter().find_map(|row| row.discount)).or(of_upstream).unwrap_or(0.0);
        settings
    }
}

fn root_of(url: &str) -> Option<String> {
    Some(url.parse::<crate::upstream::BaseUrl>().ok()?.address().trim_end_matches("/v1").to_owned())
}
