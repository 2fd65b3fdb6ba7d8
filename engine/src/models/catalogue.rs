//! The catalogue: a table of hosted models' windows and prices. One is bundled, and the data folder may hold a newer
//! one.
//!
//! After a header, each line is a [row](super::catalogue_row). If several rows have the same name, the first one
//! counts.

use std::borrow::Cow;

use super::catalogue_row::CatalogueRow;
use super::names::{nearest_relative, spellings};
use pleat_wire::prices::Rate;
use pleat_wire::tariff::{Extras, Tariff, Tier};
use pleat_wire::time::Millis;

const BUNDLED: &str = concat!(include_str!("catalogue.tsv"), include_str!("supplement.tsv"));
const HEADER: &str = "# pleat catalogue 2\t";
/// The header of version 1. Its rows are valid rows of version 2, without dates or extras such as search fees.
const FIRST_HEADER: &str = "# pleat catalogue 1\t";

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
/// Companies that host their own models. Their price is the best guess when the name turns up at another host.
const MAKERS: [&str; 6] = ["gemini", "deepseek", "xai", "moonshot", "zai", "mistral"];
/// A price change that Google has announced and that LiteLLM's table does not list.
const GEMINI_FLASH_CHANGE: PriceChange = PriceChange {
    models: &["gemini-3.6-flash", "gemini-3.7-flash", "gemini-3.8-flash"],
    prefixes: &["", "gemini/", "vertex_ai/"],
    // 2027-01-01, in UTC.
    at: 1_798_761_600_000,
    input_usd: [0.75, 1.5],
};

/// A dated change to all prices of some models, in proportion to the change in their input price.
struct PriceChange {
    models: &'static [&'static str],
    prefixes: &'static [&'static str],
    at: Millis,
    /// The price of a million tokens of input, before and after.
    input_usd: [f64; 2],
}

pub struct Catalogue {
    table: Cow<'static, str>,
}

/// The result of looking up a model in the catalogue.
#[derive(Debug, Clone)]
pub struct Catalogued {
    pub row: CatalogueRow,
    /// The model itself is not listed, and the row belongs to the closest model of its family.
    pub is_relative: bool,
}

impl Catalogue {
    pub fn bundled() -> Self {
        Self { table: BUNDLED.into() }
    }

    /// Returns this table followed by the bundled one, which supplies missing rows. If the bundled table is newer, it
    /// is returned alone.
    pub fn over_bundled(self) -> Self {
        let bundled = Self::bundled();
        if self.date() >= bundled.date() { Self { table: format!("{}{BUNDLED}", self.table).into() } } else { bundled }
    }

    pub fn from_table(table: String) -> Option<Self> {
        Some(Self { table: table.replace("\r\n", "\n").replacen(FIRST_HEADER, HEADER, 1).into() })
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
        self.lines().filter_map(CatalogueRow::parse).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.lines().filter_map(|line| Some(line.split_once('\t')?.0))
    }

    /// Finds a model's row or, failing that, its closest relative's. `host` is the upstream's host name.
    pub fn find(&self, model: &str, host: &str) -> Option<Catalogued> {
        let provider = HOSTS.iter().find(|(domain, _)| host == *domain || host.ends_with(&format!(".{domain}")));
        let providers = provider.map(|(_, name)| *name).into_iter().chain([""]).chain(MAKERS);
        let prefixes: Vec<String> =
            providers.map(|name| if name.is_empty() { String::new() } else { format!("{name}/") }).collect();
        let spellings = spellings(model);
        let own_row = |prefix: &String| spellings.iter().find_map(|name| self.row(&format!("{prefix}{name}")));
        if let Some(row) = prefixes.iter().find_map(own_row) {
            return Some(Catalogued { row, is_relative: false });
        }
        let relative = |prefix: &String| spellings.iter().find_map(|name| self.relative(prefix, name));
        prefixes.iter().find_map(relative).map(|row| Catalogued { row, is_relative: true })
    }

    fn relative(&self, prefix: &str, name: &str) -> Option<CatalogueRow> {
        let family = name.split(|letter: char| !letter.is_ascii_alphabetic()).next()?;
        // The table has zeros for some prices that it does not know.
        let priced = self
            .lines()
            .filter(|line| line.contains('=') && !line.contains("\t=0,"))
            .filter_map(|line| Some(line.split_once('\t')?.0));
        let names: Vec<&str> =
            priced.filter_map(|other| other.strip_prefix(prefix)).filter(|it| it.starts_with(family)).collect();
        self.row(&format!("{prefix}{}", nearest_relative(name, &names)?))
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        self.table.lines().filter(|line| !line.starts_with('#'))
    }

    /// Returns the row with this name. A downloaded row without extras takes the bundled row's extras.
    fn row(&self, name: &str) -> Option<CatalogueRow> {
        let opening = format!("\n{name}\t");
        let starts = memchr::memmem::find_iter(self.table.as_bytes(), &opening);
        let mut rows = starts.filter_map(|start| CatalogueRow::parse(self.table[start + 1..].lines().next()?));
        let mut row = rows.next()?;
        if let Some(tariff) = &mut row.tariff {
            if tariff.extras == Extras::default() {
                tariff.extras = rows.find_map(|bundled| bundled.tariff).map(|it| it.extras).unwrap_or_default();
            }
            GEMINI_FLASH_CHANGE.apply(name, tariff);
        }
        Some(row)
    }
}

impl PriceChange {
    /// Gives the tariff both its old and its new prices, whether the table was made before or after the change.
    fn apply(&self, name: &str, tariff: &mut Tariff) {
        let is_named = |prefix: &&str| name.strip_prefix(prefix).is_some_and(|model| self.models.contains(&model));
        let listed = self.input_usd.into_iter().find(|&usd| tariff.prices("", 0).input == Rate::per_million(usd));
        let Some(listed) = listed.filter(|_| self.prefixes.iter().any(is_named) && !tariff.changes_over_time()) else {
            return;
        };
        let [before, after] = self.input_usd.map(|usd| tariff.scaled_first_tiers(usd / listed));
        tariff.tiers =
            before.into_iter().chain(after.into_iter().map(|tier| Tier { since: self.at, ..tier })).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tariff(saved: &str, model: &str) -> Tariff {
        let table = format!("{FIRST_HEADER}2030-01-01\tcredit\r\n{saved}\r\n");
        Catalogue::from_table(table).unwrap().over_bundled().find(model, "").unwrap().row.tariff.unwrap()
    }

    #[test]
    fn a_table_of_version_1_keeps_its_prices_and_gains_the_bundled_extras() {
        let opus = tariff("claude-opus-5-5\t1000\t10\t=7,9", "claude-opus-5-5");
        assert_eq!((opus.prices("", 0).input.usd_per_million(), opus.extras.regional), (7.0, Some(1.1)));
    }

    #[test]
    fn an_announced_change_holds_whichever_side_of_it_was_listed() {
        for listed in ["0.75,3.75", "1.5,7.5"] {
            let flash = tariff(&format!("gemini-3.8-flash\t\t\t={listed}"), "gemini-3.8-flash");
            let new_year = "2027-01-01T00:00Z".parse::<jiff::Timestamp>().unwrap().as_millisecond();
            let output = |time| flash.at(time).prices("", 0).output.usd_per_million();
            assert_eq!([new_year - 1, new_year].map(output), [3.75, 7.5]);
        }
    }

    #[test]
    fn every_bundled_row_is_read_and_written_back_alike() {
        let bundled = Catalogue::bundled();
        for line in bundled.lines() {
            assert_eq!(CatalogueRow::parse(line).map(|row| row.line()), Some(format!("{line}\n")));
        }
    }
}
