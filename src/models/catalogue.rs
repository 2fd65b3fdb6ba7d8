//! The table of hosted models' windows and prices: the bundled one, or a newer one in the data folder.
//!
//! After a header, each line has a name, a window, an output limit and its tiers, separated by tabs. A tier is
//! `service>above=input,output,cache read,cache write,long-lived cache write`, in dollars per million tokens.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use pleat_strategies::Tokens;

use crate::prices::{Prices, Rate, Tariff, Tier};

const BUNDLED: &str = include_str!("catalogue.tsv");
const HEADER: &str = "# pleat catalogue 1\t";

/// The prefix that the table gives to the models of each host.
const HOSTS: [(&str, &str); 14] = [
    ("openrouter.ai", "openrouter"),
    ("groq.com", "groq"),
    ("deepseek.com", "deepseek"),
    ("mistral.ai", "mistral"),
    ("x.ai", "xai"),
    ("generativelanguage.googleapis.com", "gemini"),
    ("together.xyz", "together_ai"),
    ("fireworks.ai", "fireworks_ai"),
    ("deepinfra.com", "deepinfra"),
    ("cerebras.ai", "cerebras"),
    ("moonshot.ai", "moonshot"),
    ("z.ai", "zai"),
    ("aliyuncs.com", "dashscope"),
    ("azure.com", "azure"),
];
/// Companies that host their own models, whose price is the best guess wherever the name turns up.
const MAKERS: [&str; 6] = ["gemini", "deepseek", "xai", "mistral", "moonshot", "zai"];

pub struct Catalogue {
    table: Cow<'static, str>,
}

#[derive(Debug, Clone, Default)]
pub struct CatalogueRow {
    pub name: String,
    pub window: Option<Tokens>,
    pub max_output: Option<Tokens>,
    pub tariff: Tariff,
}

impl Catalogue {
    pub fn path(data_dir: &Path) -> PathBuf {
        data_dir.join("catalogue.tsv")
    }

    pub fn bundled() -> Self {
        Self { table: BUNDLED.into() }
    }

    /// The newer of the bundled table and the one that `pleat models update` saved.
    pub fn load(data_dir: &Path) -> Self {
        let bundled = Self::bundled();
        let path = Self::path(data_dir);
        if !path.exists() {
            return bundled;
        }
        match crate::files::read_text(&path).ok().and_then(Self::from_table) {
            Some(saved) if saved.date() >= bundled.date() => saved,
            Some(_) => bundled,
            None => {
                tracing::warn!(
                    "{} is damaged, so the bundled catalogue is used; run `pleat models update`",
                    path.display()
                );
                bundled
            }
        }
    }

    pub fn from_table(table: String) -> Option<Self> {
        Some(Self { table: table.replace("\r\n", "\n").into() })
            .filter(|it| it.table.starts_with(HEADER) && it.names().next().is_some())
    }

    pub fn from_rows(rows: &[CatalogueRow], date: &str, credit: &str) -> Self {
        let lines: String = rows.iter().map(CatalogueRow::line).collect();
        Self { table: format!("{HEADER}{date}\t{credit}\n{lines}").into() }
    }

    pub fn table(&self) -> &str {
        &self.table
    }

    pub fn date(&self) -> &str {
        self.table.get(HEADER.len()..).and_then(|rest| rest.split(['\t', '\n']).next()).unwrap_or_default()
    }

    pub fn rows(&self) -> Vec<CatalogueRow> {
        self.table.lines().skip(1).filter_map(CatalogueRow::parse).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.table.lines().skip(1).filter_map(|line| Some(line.split_once('\t')?.0))
    }

    /// Tries the name as given and then ever plainer: without its provider, its variant and its date.
    pub fn find(&self, model: &str, host: &str) -> Option<CatalogueRow> {
        let name = model.trim().trim_start_matches("models/").to_ascii_lowercase();
        let provider = HOSTS.iter().find(|(domain, _)| host == *domain || host.ends_with(&format!(".{domain}")));
        let suffixes = std::iter::successors(Some(name.as_str()), |name| Some(name.split_once('/')?.1)).take(4);
        let spellings: Vec<String> = suffixes.flat_map(spellings).collect();
        let exact = provider.map(|(_, prefix)| *prefix).into_iter().chain([""]);
        let with =
            |prefix: &str, name: &str| self.row(&format!("{prefix}{}{name}", if prefix.is_empty() { "" } else { "/" }));
        exact.chain(MAKERS).find_map(|prefix| spellings.iter().find_map(|name| with(prefix, name)))
    }

    fn row(&self, name: &str) -> Option<CatalogueRow> {
        let start = memchr::memmem::find(self.table.as_bytes(), format!("\n{name}\t").as_bytes())?;
        CatalogueRow::parse(self.table[start + 1..].lines().next()?)
    }
}

fn spellings(name: &str) -> Vec<String> {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    let plain = name.split(['[', '@']).next().unwrap_or(name);
    let plain = [":nitro", ":floor", ":online", ":thinking", "-latest"]
        .iter()
        .fold(plain, |name, end| name.trim_end_matches(end));
    // -2024-08-06, -20250929, -0613
    let undated = [11, 9, 5].into_iter().filter_map(|length| plain.split_at_checked(plain.len().checked_sub(length)?));
    let undated = undated.filter(|(_, date)| date.starts_with('-') && is_digits(date) && !date[1..5].contains('-'));
    let names = [name, plain].into_iter().chain(undated.map(|(name, _)| name));
    // OpenRouter writes claude-sonnet-4.5 for claude-sonnet-4-5.
    let both = |name: &str| {
        [name.to_owned(), if name.starts_with("claude") { name.replace('.', "-") } else { name.to_owned() }]
    };
    let mut spellings: Vec<String> = names.flat_map(both).collect();
    spellings.dedup();
    spellings
}

impl CatalogueRow {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split('\t');
        let name = fields.next()?.to_owned();
        let window = fields.next()?;
        let max_output = fields.next()?;
        let tier = |field: &str| {
            let ((service, above), rates) =
                field.split_once('=').map(|(key, rates)| (key.split_once('>').unwrap_or((key, "0")), rates))?;
            let mut rates = rates.split(',').map(|rate| rate.parse().ok().map(Rate::per_million));
            let prices = Prices::from_parts(std::array::from_fn(|_| rates.next().flatten()))?;
            Some(Tier { service: service.to_owned(), above: above.parse().ok()?, prices })
        };
        let tariff = Tariff(fields.map(tier).collect::<Option<_>>()?);
        let tokens = |text: &str| text.parse::<u32>().ok().filter(|&tokens| tokens > 0).map(Tokens::from);
        Some(Self { name, window: tokens(window), max_output: tokens(max_output), tariff })
    }

    fn line(&self) -> String {
        let number = |tokens: Option<Tokens>| tokens.map(|tokens| tokens.to_string()).unwrap_or_default();
        let mut line = format!("{}\t{}\t{}", self.name, number(self.window), number(self.max_output));
        for Tier { service, above, prices } in &self.tariff.0 {
            // Prices that follow from the others are left out.
            let parts = prices.parts();
            let implies_rest = |&given: &usize| {
                Prices::from_parts(std::array::from_fn(|index| (index < given).then_some(parts[index])))
                    == Some(*prices)
            };
            let rates = parts.iter().take((2..5).find(implies_rest).unwrap_or(5));
            let rates: Vec<String> = rates.map(|rate| rate.usd_per_million().to_string()).collect();
            let above = if *above == 0 { String::new() } else { format!(">{above}") };
            line += &format!("\t{service}{above}={}", rates.join(","));
        }
        line + "\n"
    }
}
