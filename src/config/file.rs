//! Reads `pleat.toml`. Its top-level keys go through the flags' parser, so both accept and reject the same values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::{Args, FromArgMatches};
use pleat_strategies::Conventions;
use pleat_wire::Billing;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::flags::{FileFlags, Flags};
use super::origins::Origins;
use super::service::Service;
use super::values;
use crate::upstream::BaseUrl;

const FILE_NAME: &str = "pleat.toml";
const TABLES: [&str; 7] = ["upstreams", "models", "teams", "clients", "strategies", "split", "conventions"];

#[derive(Default)]
pub struct File {
    pub places: FileFlags,
    pub flags: Flags,
    pub upstreams: BTreeMap<String, UpstreamEntry>,
    /// The upstreams that a run has replaced. Their discounts and billing still apply to their URLs.
    pub replaced_upstreams: Vec<UpstreamEntry>,
    pub models: BTreeMap<String, ModelEntry>,
    pub teams: BTreeMap<String, TeamEntry>,
    pub clients: BTreeMap<String, ClientEntry>,
    pub strategies: BTreeMap<String, StrategyEntry>,
    pub split: Vec<(String, f64)>,
    pub conventions: Conventions,
    pub service: Option<Service>,
    /// The settings are for a run or the user's own service, both of which serve one person's harnesses.
    pub is_personal: bool,
    pub origins: Origins,
    /// Relative paths in the file start here.
    pub folder: PathBuf,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpstreamEntry {
    pub url: String,
    pub key_env: Option<String>,
    pub key_file: Option<PathBuf>,
    pub key_command: Option<String>,
    pub aws_command: Option<String>,
    #[serde(default, deserialize_with = "billing")]
    pub billing: Option<Billing>,
    #[serde(default, deserialize_with = "discount")]
    pub discount: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelEntry {
    #[serde(default, deserialize_with = "tokens")]
    pub window: Option<u64>,
    #[serde(default, deserialize_with = "tokens")]
    pub max_output: Option<u64>,
    #[serde(default, deserialize_with = "price")]
    pub input: Option<f64>,
    #[serde(default, deserialize_with = "price")]
    pub output: Option<f64>,
    #[serde(default, deserialize_with = "price")]
    pub cache_read: Option<f64>,
    #[serde(default, deserialize_with = "price")]
    pub cache_write: Option<f64>,
    #[serde(default, deserialize_with = "price")]
    pub cache_write_long: Option<f64>,
    #[serde(default, deserialize_with = "discount")]
    pub discount: Option<f64>,
    pub tokenizer: Option<String>,
    pub chat_template: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientEntry {
    pub key: Option<String>,
    pub key_env: Option<String>,
    pub key_file: Option<PathBuf>,
    #[serde(default, deserialize_with = "dollars")]
    pub daily_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub monthly_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub session_usd: Option<f64>,
    #[serde(default)]
    pub paths: Vec<String>,
    pub team: Option<String>,
    #[serde(default, deserialize_with = "names")]
    pub models: Option<Vec<String>>,
    #[serde(default, deserialize_with = "names")]
    pub upstreams: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TeamEntry {
    #[serde(default, deserialize_with = "dollars")]
    pub daily_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub monthly_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub each_daily_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub each_monthly_usd: Option<f64>,
    #[serde(default, deserialize_with = "dollars")]
    pub session_usd: Option<f64>,
    #[serde(default, deserialize_with = "names")]
    pub models: Option<Vec<String>>,
    #[serde(default, deserialize_with = "names")]
    pub upstreams: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StrategyEntry {
    pub strategy: String,
}

impl UpstreamEntry {
    fn has_key(&self) -> bool {
        let has_source = [&self.key_env, &self.key_command, &self.aws_command].into_iter().any(Option::is_some);
        has_source || self.key_file.is_some() || self.url.parse::<BaseUrl>().is_ok_and(|url| url.has_credential())
    }
}

impl File {
    /// Adds an upstream for which callers send their own key.
    pub fn add_upstream(&mut self, name: &str, url: &str) {
        let entry = UpstreamEntry { url: url.to_owned(), ..UpstreamEntry::default() };
        self.replaced_upstreams.extend(self.upstreams.insert(name.to_owned(), entry));
    }

    /// Removes the settings that describe a server and should not apply to the user's own harnesses.
    pub fn drop_server_settings(&mut self) {
        (self.flags.upstream, self.flags.listen) = (None, None);
        self.clients.clear();
        self.teams.clear();
        self.is_personal = true;
    }

    /// Removes each upstream that has a key, unless the settings send requests or summaries there.
    pub fn drop_unused_upstreams(&mut self) {
        let used = [&self.flags.upstream, &self.flags.summary_upstream];
        let is_unused = |name: &String, entry: &mut UpstreamEntry| {
            entry.has_key() && !used.iter().copied().flatten().any(|used| used.eq_ignore_ascii_case(name))
        };
        self.replaced_upstreams.extend(self.upstreams.extract_if(.., is_unused).map(|(_, entry)| entry));
    }

    /// The address of the default upstream. An invalid one is reported later, when the settings are resolved.
    pub fn upstream_address(&self) -> Option<String> {
        let given = self.flags.upstream.as_ref()?;
        let named = self.upstreams.iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
        let url = named.map_or(given, |(_, entry)| &entry.url);
        Some(url.parse::<BaseUrl>().map(|url| url.address()).unwrap_or_default())
    }

    /// Reads the named file, or else the one in the user's config folder. The working folder is never searched: it may
    /// be someone else's project, whose file could redirect the user's key or name a command to run.
    pub fn find(named: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = named.map(Path::to_owned).or_else(users_file) else { return Ok(Self::default()) };
        let text = crate::files::read_text(&path)?;
        let mut file =
            Self::parse(&text, path.parent().unwrap_or(Path::new(""))).with_context(|| path.display().to_string())?;
        file.origins.file = Some(path);
        Ok(file)
    }

    /// Like [`File::find`], but warns if the working folder has a file that the user may have expected pleat to read.
    pub fn find_and_warn(named: Option<&Path>) -> anyhow::Result<Self> {
        if Self::ignores_local_file(named) {
            eprintln!("note: pleat ignores the {FILE_NAME} in this folder. If it is yours, pass --config {FILE_NAME}.");
        }
        Self::find(named)
    }

    /// Whether the working folder has a settings file that [`File::find`] ignores.
    pub fn ignores_local_file(named: Option<&Path>) -> bool {
        let is_the_users =
            || users_file().is_some_and(|path| same_file::is_same_file(path, FILE_NAME).unwrap_or(false));
        named.is_none() && Path::new(FILE_NAME).exists() && !is_the_users()
    }

    /// Reads only the clients' keys, from a file that is invalid for some other reason. Returns `None` if it is not
    /// even TOML.
    pub fn with_only_keys(path: &Path) -> Option<Self> {
        let mut table = parse_table(&crate::files::read_text(path).ok()?).ok()?;
        for (_, client) in table.get_mut("clients").and_then(Value::as_table_mut).into_iter().flatten() {
            let fields = client.as_table_mut()?;
            *fields = with_normal_keys(fields.clone()).ok()?;
            fields.retain(|name, _| matches!(name, "key" | "key_env" | "key_file"));
        }
        let clients = entries(&mut table, "clients", None).ok()?;
        Some(Self { clients, folder: path.parent()?.to_owned(), ..Self::default() })
    }

    pub fn parse(text: &str, folder: &Path) -> anyhow::Result<Self> {
        let mut table = parse_table(text)?;
        let mut file = Self {
            upstreams: entries(&mut table, "upstreams", Some("url"))?,
            models: entries(&mut table, "models", None)?,
            teams: entries(&mut table, "teams", None)?,
            clients: entries(&mut table, "clients", None)?,
            strategies: entries(&mut table, "strategies", Some("strategy"))?,
            split: split(&mut table).context("[split]")?,
            conventions: conventions(&mut table).context("[conventions]")?,
            folder: folder.to_owned(),
            ..Self::default()
        };
        for (key, value) in table {
            file.set(&key, &value)?;
            file.origins.keys_of_file.insert(key);
        }
        let Flags { record, tls_cert, tls_key, .. } = &mut file.flags;
        for path in [&mut file.places.data_dir, record, tls_cert, tls_key].into_iter().flatten() {
            *path = resolve(folder, path);
        }
        Ok(file)
    }

    /// Sets one of the top-level keys.
    pub fn set(&mut self, key: &str, value: &Value) -> anyhow::Result<()> {
        let parser = Flags::augment_args(FileFlags::augment_args(clap::Command::new("pleat").no_binary_name(true)));
        let parser = parser.mut_args(|flag| flag.env(None));
        let keys: Vec<&str> =
            parser.get_arguments().map(|flag| flag.get_id().as_str()).filter(|&id| id != "config").collect();
        if !keys.contains(&key) {
            if let Some(similar) = most_similar(key, keys.iter().copied().chain(TABLES)) {
                bail!("there is no setting `{key}`; did you mean `{similar}`?");
            }
            bail!("there is no setting `{key}`; use one of {}, or a table of {}", keys.join(", "), TABLES.join(", "));
        }
        let text = scalar(value).ok_or_else(|| anyhow!("`{key}` takes one value, not a list or a table"))?;
        let matches =
            parser.try_get_matches_from([format!("--{}={text}", key.replace('_', "-"))]).map_err(|error| {
                let choices =
                    error.get(clap::error::ContextKind::ValidValue).map(|choices| format!("use one of {choices}"));
                let fix = choices.or_else(|| std::error::Error::source(&error).map(ToString::to_string));
                anyhow!(
                    "invalid value '{text}' for `{key}`: {}",
                    fix.unwrap_or_else(|| "it may not be empty".to_owned())
                )
            })?;
        self.origins.override_key(key);
        self.places.update_from_arg_matches(&matches)?;
        Ok(self.flags.update_from_arg_matches(&matches)?)
    }
}

/// The known name that `typed` is most likely a typo of, if any.
fn most_similar<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    const MAX_TYPOS: usize = 2;
    let distances = known.map(|name| (strsim::damerau_levenshtein(typed, name), name));
    distances.filter(|(distance, _)| *distance <= MAX_TYPOS).min().map(|(_, name)| name)
}

fn parse_table(text: &str) -> anyhow::Result<Table> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        // The parser's full message is not used, because it quotes the line, which can contain an API key.
        let line = crate::files::line_at(&text, error.span().map_or(0, |span| span.start));
        anyhow!("line {line} is not valid TOML: {}", error.message())
    })?;
    with_normal_keys(table)
}

fn users_file() -> Option<PathBuf> {
    Some(super::config_folder()?.join(FILE_NAME)).filter(|path| path.exists())
}

pub fn resolve(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

/// Normalises the table's keys, so that `Data-Dir` means `data_dir`.
fn with_normal_keys(table: Table) -> anyhow::Result<Table> {
    let mut plain = Table::new();
    for (key, value) in table {
        let key = key.trim().to_ascii_lowercase().replace('-', "_");
        anyhow::ensure!(plain.insert(key.clone(), value).is_none(), "`{key}` is set twice; remove one");
    }
    Ok(plain)
}

/// Reads the entries of a table of tables. A bare string is short for an entry with only the `main` field.
fn entries<T: DeserializeOwned>(
    file: &mut Table,
    table: &str,
    main: Option<&str>,
) -> anyhow::Result<BTreeMap<String, T>> {
    let entries = match file.remove(table) {
        Some(Value::Table(entries)) => entries,
        Some(_) => bail!("`{table}` must be a table, written [{table}.NAME]"),
        None => Table::new(),
    };
    let entry = |(name, value): (String, Value)| {
        let fields = match (value, main) {
            (Value::Table(fields), _) => with_normal_keys(fields)?,
            (text @ Value::String(_), Some(main)) => Table::from_iter([(main.to_owned(), text)]),
            _ => bail!("`{name}` in [{table}] must be a table, written [{table}.\"{name}\"]"),
        };
        if let Some((rest, _)) = fields.iter().find(|(_, value)| value.is_table()) {
            bail!("a name with a dot needs quotes: write [{table}.\"{name}.{rest}\"]");
        }
        let entry = fields
            .try_into()
            .map_err(|error| anyhow!("[{table}.{name}]: {}", error.to_string().trim().replace('\n', " ")))?;
        Ok((name, entry))
    };
    entries.into_iter().map(entry).collect()
}

/// Reads the names and weights of the arms in `[split]`.
fn split(file: &mut Table) -> anyhow::Result<Vec<(String, f64)>> {
    let arms = match file.remove("split") {
        Some(Value::Table(arms)) => arms,
        Some(_) => bail!("it must be a table, with a line such as `fold = 90` for each arm"),
        None => Table::new(),
    };
    let weigh = |(name, value): (String, Value)| {
        let weight = scalar(&value).and_then(|text| text.trim().trim_end_matches('%').trim_end().parse::<f64>().ok());
        let weight = weight.filter(|weight| (0.0..=1e9).contains(weight));
        Ok((name.trim().to_owned(), weight.with_context(|| format!("`{name}` takes a weight, such as 50"))?.abs()))
    };
    arms.into_iter().map(weigh).collect()
}

/// Reads the table `[conventions]`, in which each key takes one pattern or a list of them.
fn conventions(file: &mut Table) -> anyhow::Result<Conventions> {
    let keys = match file.remove("conventions") {
        Some(Value::Table(keys)) => with_normal_keys(keys)?,
        Some(_) => bail!("it must be a table, with keys such as answer_tools"),
        None => Table::new(),
    };
    let mut conventions = Conventions::default();
    for (key, value) in &keys {
        for pattern in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            conventions.add(key, pattern.as_str().with_context(|| format!("`{key}` takes a list of strings"))?)?;
        }
    }
    Ok(conventions)
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(_) | Value::Table(_) => None,
        other => Some(other.to_string()),
    }
}

fn parsed<'de, D: serde::Deserializer<'de>, T>(
    input: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    let value = Value::deserialize(input)?;
    let text = scalar(&value).unwrap_or_else(|| value.to_string());
    parse(&text).map(Some).map_err(|fix| serde::de::Error::custom(format!("'{text}' is invalid ({fix})")))
}

fn tokens<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, values::tokens)
}

fn dollars<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    parsed(input, values::dollars)
}

fn price<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    parsed(input, values::price)
}

/// Accepts a list of names, or one string with commas between them.
fn names<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    let value = Value::deserialize(input)?;
    let texts = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice).iter().map(Value::as_str);
    let texts: Option<Vec<&str>> = texts.collect();
    let texts =
        texts.ok_or_else(|| serde::de::Error::custom("use a list of names in quotes, such as [\"a\", \"b*\"]"))?;
    let names = texts.into_iter().flat_map(|text| text.split(',')).map(str::trim).filter(|name| !name.is_empty());
    Ok(Some(names.map(str::to_owned).collect()))
}

fn billing<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Billing>, D::Error> {
    parsed(input, |text| text.trim().parse().map_err(|_| "use api or plan".to_owned()))
}

fn discount<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    parsed(input, values::discount)
}
