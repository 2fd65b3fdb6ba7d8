//! Every setting, defined once: as a flag, a `PLEAT_*` variable and a key of `pleat.toml`.
//!
//! No flag has a clap default, because that would override the file's value. `Config::resolve` applies the defaults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use clap::builder::BoolishValueParser;
use pleat_strategies::{Thresholds, Tokens, Trigger};
use regex::Regex;

use super::origins::Origins;
use super::values::{
    CatalogueSource, Retention, address, catalogue_source, dollars, duration, error_pattern, patience, percent,
    positive, retention, tokens, trigger,
};
use crate::calendar::Zone;
use crate::upstream::BaseUrl;

// Where pleat keeps its files. (A doc comment here would replace each subcommand's description in its help.)
#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Files")]
pub struct FileFlags {
    /// The settings file [default: pleat.toml in the platform's config folder]
    #[arg(long, env = "PLEAT_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The folder for cuts and the ledger [default: the platform's data folder]
    #[arg(long, env = "PLEAT_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,

    /// A PostgreSQL database that replicas share [default: SQLite in the data folder]
    #[arg(long, env = "PLEAT_DATABASE", value_name = "URL", hide_env_values = true)]
    pub database: Option<String>,
}

impl FileFlags {
    /// The data folder from these flags, or else from `weaker`, or else the platform's default.
    pub fn data_dir_or(&self, weaker: &Self) -> anyhow::Result<PathBuf> {
        let named = self.data_dir.clone().or(weaker.data_dir.clone());
        let folder = named.or_else(|| Some(super::project_folders()?.data_local_dir().to_owned()));
        folder.context("there is no home folder to keep data in; set --data-dir")
    }
}

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Proxy")]
pub struct Flags {
    /// The provider's base URL, a preset such as openai or ollama, or a name from [upstreams]
    #[arg(long, env = "PLEAT_UPSTREAM", value_name = "URL", hide_env_values = true)]
    pub upstream: Option<String>,

    /// The address to listen on [default: 127.0.0.1:8787; a free port under `run`]
    #[arg(long, env = "PLEAT_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub listen: Option<SocketAddr>,

    /// Serve HTTPS with this certificate chain, in PEM form. It is read again on SIGHUP
    #[arg(long, env = "PLEAT_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM form
    #[arg(long, env = "PLEAT_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// Give up on an upstream that has been silent for this long [default: 15m]
    #[arg(long, env = "PLEAT_IDLE_TIMEOUT", value_name = "TIME", value_parser = duration)]
    pub idle_timeout: Option<Duration>,

    /// On SIGTERM, wait this long for replies in flight [default: 2m; 1s under `run`]
    #[arg(long, env = "PLEAT_DRAIN_TIMEOUT", value_name = "TIME", value_parser = duration)]
    pub drain_timeout: Option<Duration>,

    /// Ask for usage on Chat streams, and hide the extra chunk from a client that did not ask for it [default: on]
    #[arg(long, env = "PLEAT_STREAM_USAGE", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub stream_usage: Option<bool>,

    /// Add cache marks where the provider needs them and the client set none [default: on]
    #[arg(long, env = "PLEAT_CACHE_MARKS", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub cache_marks: Option<bool>,

    /// Keep the provider's cache alive during pauses, as long as that saves money [default: off]
    #[arg(long, env = "PLEAT_KEEP_WARM", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub keep_warm: Option<bool>,

    /// The model's window in tokens [default: as the provider reports it]
    #[arg(long, env = "PLEAT_WINDOW", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub window: Option<Tokens>,

    /// Keep prompts under this many tokens, whatever the window
    #[arg(long, env = "PLEAT_BUDGET", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub budget: Option<Tokens>,

    /// The prompt size at which the harness would compact by itself; pleat keeps prompts below it [default: known for
    /// Codex, Claude Code and Gemini CLI]
    #[arg(long, env = "PLEAT_HARNESS_WINDOW", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub harness_window: Option<Tokens>,

    /// fold, truncate, drop, mask, summarize, exec:COMMAND, or a name from [strategies] [default: fold]
    #[arg(long, env = "PLEAT_STRATEGY", value_name = "NAME", help_heading = "Compaction")]
    pub strategy: Option<String>,

    /// When to shorten the history: when nearly full (window), also to save money (cost) or never (off)
    /// [default: window]
    #[arg(long, env = "PLEAT_TRIGGER", value_name = "window|cost|off", value_parser = trigger, help_heading = "Compaction")]
    pub trigger: Option<Trigger>,

    #[command(flatten)]
    pub thresholds: ThresholdFlags,

    /// Let the model fetch what was cut, with the tool that `pleat mcp` serves [default: off]
    #[arg(long, env = "PLEAT_RECALL", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Compaction")]
    pub recall: Option<bool>,

    /// A regular expression that matches the provider's error for a prompt that is too long, if pleat does not
    /// recognise it
    #[arg(long, env = "PLEAT_OVERFLOW_PATTERN", value_name = "REGEX", value_parser = error_pattern, help_heading = "Compaction")]
    pub overflow_pattern: Option<Regex>,

    /// How long an exec: strategy may take to make a plan [default: 10s]
    #[arg(long, env = "PLEAT_STRATEGY_TIMEOUT", value_name = "TIME", value_parser = duration, help_heading = "Compaction")]
    pub strategy_timeout: Option<Duration>,

    /// The model that writes summaries [default: the caller's]
    #[arg(long, env = "PLEAT_SUMMARY_MODEL", value_name = "NAME", help_heading = "Compaction")]
    pub summary_model: Option<String>,

    /// The name from [upstreams] that serves the summary model [default: the caller's upstream and key]
    #[arg(long, env = "PLEAT_SUMMARY_UPSTREAM", value_name = "NAME", help_heading = "Compaction")]
    pub summary_upstream: Option<String>,

    /// How long a request that does not fit waits for its summary [default: 30s; 5m on llama.cpp]
    #[arg(long, env = "PLEAT_SUMMARY_WAIT", value_name = "TIME", value_parser = duration, help_heading = "Compaction")]
    pub summary_wait: Option<Duration>,

    /// Count with this open model's tokenizer and chat template: a Hugging Face name or a folder
    #[arg(long, env = "PLEAT_TOKENIZER", value_name = "NAME|DIR", help_heading = "Compaction")]
    pub tokenizer: Option<String>,

    /// Save each conversation's latest request in this folder, for `pleat compare`. It holds prompts, but no credentials
    #[arg(long, env = "PLEAT_RECORD", value_name = "DIR", help_heading = "Operation")]
    pub record: Option<PathBuf>,

    /// The time zone for daily and monthly limits and for the pages, such as Europe/Berlin, or local [default: UTC]
    #[arg(long, env = "PLEAT_TIME_ZONE", value_name = "ZONE", help_heading = "Operation")]
    pub time_zone: Option<Zone>,

    /// How the log is written [default: text]
    #[arg(
        long,
        env = "PLEAT_LOG_FORMAT",
        value_name = "text|json",
        ignore_case = true,
        hide_possible_values = true,
        help_heading = "Operation"
    )]
    pub log_format: Option<LogFormat>,

    /// Delete each round-trip's record after this many days; totals are kept. The store remembers this until it is set
    /// again [default: off]
    #[arg(long, env = "PLEAT_RETENTION_DAYS", value_name = "N|off", value_parser = retention, help_heading = "Operation")]
    pub retention_days: Option<Retention>,

    /// The size of the cache of recent requests, in MiB [default: 1/16 of the machine's memory, or 1/4 of a container's
    /// limit]
    #[arg(long, env = "PLEAT_MEMO_MIB", value_name = "N", value_parser = positive, help_heading = "Operation")]
    pub memo_mib: Option<u64>,

    /// The most MiB of request bodies in flight at once; further requests get status 503 [default: 512, or 1/16 of a
    /// container's limit]
    #[arg(long, env = "PLEAT_IN_FLIGHT_MIB", value_name = "N", value_parser = positive, help_heading = "Operation")]
    pub in_flight_mib: Option<u64>,

    /// The most client connections open at once; further ones get status 503 [default: 8192]
    #[arg(long, env = "PLEAT_MAX_CONNECTIONS", value_name = "N", value_parser = positive, help_heading = "Operation")]
    pub max_connections: Option<u64>,

    /// Give up on a client that neither sends its request nor reads its reply for this long [default: 1m]
    #[arg(long, env = "PLEAT_CLIENT_TIMEOUT", value_name = "TIME", value_parser = duration, help_heading = "Operation")]
    pub client_timeout: Option<Duration>,

    /// The token for the pages and /metrics. Set it as a variable, since other users can read a command line [default:
    /// a random one, which pleat prints]
    #[arg(long, env = "PLEAT_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true, help_heading = "Operation")]
    pub admin_token: Option<String>,

    /// Show conversations' text on the pages [default: on, unless clients are named or the address is not loopback]
    #[arg(long, env = "PLEAT_SHOW_TEXT", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Operation")]
    pub show_text: Option<bool>,

    /// The dollar limit for each session, such as one `pleat run`. Without a session, it limits each conversation
    #[arg(long, env = "PLEAT_SESSION_USD", value_name = "USD", value_parser = dollars, allow_negative_numbers = true, help_heading = "Operation")]
    pub session_usd: Option<f64>,

    /// Post to this webhook, such as Slack's, when 80% of a limit is spent and when the limit first denies a request
    #[arg(long, env = "PLEAT_NOTIFY", value_name = "URL", hide_env_values = true, help_heading = "Operation")]
    pub notify: Option<String>,

    /// Fetch a newer catalogue of prices when a model is missing from it, from LiteLLM or this URL [default: off]
    #[arg(long, env = "PLEAT_REFRESH_CATALOGUE", value_name = "on|off|URL", value_parser = catalogue_source, help_heading = "Operation")]
    pub refresh_catalogue: Option<CatalogueSource>,

    /// Whether to admit requests while the store is down and their limits or keys cannot be checked [default: admit]
    #[arg(
        long,
        env = "PLEAT_STORE_OUTAGE",
        value_name = "admit|refuse",
        ignore_case = true,
        hide_possible_values = true,
        help_heading = "Operation"
    )]
    pub store_outage: Option<Outage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Outage {
    Admit,
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args, Default, Clone, Copy)]
pub struct ThresholdFlags {
    /// With --trigger cost, how many tokens of the history a cut keeps [default: 19000]
    #[arg(long, env = "PLEAT_KEEP", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub keep: Option<Tokens>,

    /// With --trigger cost, how long to put off a cut: 200 waits until re-sending the old history has cost twice as
    /// much as the cut would [default: 420]
    #[arg(long, env = "PLEAT_PATIENCE", value_name = "PERCENT", value_parser = patience, help_heading = "Compaction")]
    pub patience: Option<u64>,

    /// Cut when the history fills this percentage of the space available for it [default: 80]
    #[arg(long, env = "PLEAT_CUT_AT", value_name = "PERCENT", value_parser = percent, help_heading = "Compaction")]
    pub cut_at: Option<u64>,

    /// Cut the history down to this percentage of the space available for it [default: 40, or half of --cut-at if that
    /// is less, and at most 40,000 tokens]
    #[arg(long, env = "PLEAT_CUT_TO", value_name = "PERCENT", value_parser = percent, help_heading = "Compaction")]
    pub cut_to: Option<u64>,
}

impl ThresholdFlags {
    /// Applies these flags to `thresholds`. A flag that is not given keeps its value from there.
    pub fn over(self, mut thresholds: Thresholds, origins: &Origins) -> anyhow::Result<Thresholds> {
        let usual_cut_to = self.cut_at.map_or(thresholds.cut_to, |cut_at| Thresholds::default().cut_to.min(cut_at / 2));
        thresholds.keep = self.keep.unwrap_or(thresholds.keep);
        thresholds.patience = self.patience.unwrap_or(thresholds.patience);
        thresholds.cut_at = self.cut_at.unwrap_or(thresholds.cut_at);
        thresholds.cut_to = self.cut_to.unwrap_or(usual_cut_to);
        thresholds.most_kept = thresholds.most_kept.filter(|_| self.cut_to.is_none());
        // A cut is worth making only if it frees at least a third as much as it keeps.
        let highest = thresholds.cut_at * 3 / 4;
        anyhow::ensure!(
            thresholds.cut_to <= highest,
            "invalid value '{}' for {}: it must be at most {highest} when {} is {}, or a cut would free too little",
            thresholds.cut_to,
            origins.name("cut_to"),
            origins.name("cut_at"),
            thresholds.cut_at
        );
        Ok(thresholds)
    }
}

pub fn base_url(setting: &str, text: &str) -> anyhow::Result<BaseUrl> {
    text.parse()
        .map_err(|fix| anyhow::anyhow!("invalid value '{}' for {setting}: {fix}", super::without_password(text)))
}
