//! Every setting, defined once: as a flag, a `PLEAT_*` variable and a key of `pleat.toml`.
//!
//! None has a default in clap's sense, which would hide the file's value; `Config::resolve` applies them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use clap::builder::BoolishValueParser;
use pleat_strategies::{Thresholds, Tokens, Trigger};
use regex::Regex;

use super::values::{
    CatalogueSource, Retention, address, catalogue_source, dollars, duration, patience, percent, positive, retention,
    tokens, trigger, wording,
};
use crate::calendar::Zone;
use crate::upstream::BaseUrl;

// Where pleat keeps things. (A doc comment here would replace each subcommand's own in its help.)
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
    /// The data folder that these name, or else `weaker`, or else the platform's.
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

    /// On SIGTERM, wait this long for replies in flight [default: 2m]
    #[arg(long, env = "PLEAT_DRAIN_TIMEOUT", value_name = "TIME", value_parser = duration)]
    pub drain_timeout: Option<Duration>,

    /// Ask for usage on Chat streams, and hide the extra chunk from a client that did not [default: on]
    #[arg(long, env = "PLEAT_STREAM_USAGE", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub stream_usage: Option<bool>,

    /// Add cache marks where the provider needs them and the client set none [default: on]
    #[arg(long, env = "PLEAT_CACHE_MARKS", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub cache_marks: Option<bool>,

    /// Keep the provider's cache alive during pauses, while that pays [default: off]
    #[arg(long, env = "PLEAT_KEEP_WARM", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub keep_warm: Option<bool>,

    /// The model's window in tokens [default: asked of the upstream]
    #[arg(long, env = "PLEAT_WINDOW", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub window: Option<Tokens>,

    /// Hold prompts under this many tokens, whatever the window
    #[arg(long, env = "PLEAT_BUDGET", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub budget: Option<Tokens>,

    /// The prompt size at which the harness would compact by itself, which pleat then keeps under [default: known for
    /// Codex, Claude Code and Gemini CLI]
    #[arg(long, env = "PLEAT_HARNESS_WINDOW", value_name = "N", value_parser = tokens, help_heading = "Compaction")]
    pub harness_window: Option<Tokens>,

    /// fold, truncate, drop, mask, summarize, exec:COMMAND, or a name from [strategies] [default: fold]
    #[arg(long, env = "PLEAT_STRATEGY", value_name = "NAME", help_heading = "Compaction")]
    pub strategy: Option<String>,

    /// window: cut near the window; cost: also to save money; off: never [default: window]
    #[arg(long, env = "PLEAT_TRIGGER", value_name = "window|cost|off", value_parser = trigger, help_heading = "Compaction")]
    pub trigger: Option<Trigger>,

    #[command(flatten)]
    pub thresholds: ThresholdFlags,

    /// Let the model fetch what was cut, with the tool that `pleat mcp` serves [default: off]
    #[arg(long, env = "PLEAT_RECALL", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Compaction")]
    pub recall: Option<bool>,

    /// A regular expression for the upstream's way of saying that a prompt is too long, if pleat does not know it
    #[arg(long, env = "PLEAT_OVERFLOW_PATTERN", value_name = "REGEX", value_parser = wording, help_heading = "Compaction")]
    pub overflow_pattern: Option<Regex>,

    /// How long an exec: strategy may take for a plan [default: 10s]
    #[arg(long, env = "PLEAT_STRATEGY_TIMEOUT", value_name = "TIME", value_parser = duration, help_heading = "Compaction")]
    pub strategy_timeout: Option<Duration>,

    /// The model that writes summaries [default: the caller's]
    #[arg(long, env = "PLEAT_SUMMARY_MODEL", value_name = "NAME", help_heading = "Compaction")]
    pub summary_model: Option<String>,

    /// The name from [upstreams] that serves that model [default: the caller's, with the caller's key]
    #[arg(long, env = "PLEAT_SUMMARY_UPSTREAM", value_name = "NAME", help_heading = "Compaction")]
    pub summary_upstream: Option<String>,

    /// How long a request waits for a summary without which it would not fit [default: 30s; 5m on llama.cpp]
    #[arg(long, env = "PLEAT_SUMMARY_WAIT", value_name = "TIME", value_parser = duration, help_heading = "Compaction")]
    pub summary_wait: Option<Duration>,

    /// Count with this open model's tokenizer and chat template: a Hugging Face name or a folder
    #[arg(long, env = "PLEAT_TOKENIZER", value_name = "NAME|DIR", help_heading = "Compaction")]
    pub tokenizer: Option<String>,

    /// Save each conversation's latest request in this folder, for `pleat compare`. It holds prompts, but no credentials
    #[arg(long, env = "PLEAT_RECORD", value_name = "DIR", help_heading = "Operation")]
    pub record: Option<PathBuf>,

    /// The zone whose days and months the spending limits and pages go by, such as Europe/Berlin, or local [default: UTC]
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

    /// Delete each round-trip after this many days, and keep only its share of the sums. The store remembers this until
    /// it is set again [default: off]
    #[arg(long, env = "PLEAT_RETENTION_DAYS", value_name = "N|off", value_parser = retention, help_heading = "Operation")]
    pub retention_days: Option<Retention>,

    /// The memory for remembered requests, in MiB [default: a sixteenth of the machine's, or a quarter of a memory limit]
    #[arg(long, env = "PLEAT_MEMO_MIB", value_name = "N", value_parser = positive, help_heading = "Operation")]
    pub memo_mib: Option<u64>,

    /// The most MiB of request bodies in flight at once; more get status 503 [default: 512, or a sixteenth of a memory limit]
    #[arg(long, env = "PLEAT_IN_FLIGHT_MIB", value_name = "N", value_parser = positive, help_heading = "Operation")]
    pub in_flight_mib: Option<u64>,

    /// The most client connections open at once; more get status 503 [default: 8192]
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

    /// The most that one run, harness session or conversation may spend, in dollars
    #[arg(long, env = "PLEAT_SESSION_USD", value_name = "USD", value_parser = dollars, help_heading = "Operation")]
    pub session_usd: Option<f64>,

    /// Post to this webhook, such as Slack's, when 80% of a limit is spent and when it first refuses a request
    #[arg(long, env = "PLEAT_NOTIFY", value_name = "URL", hide_env_values = true, help_heading = "Operation")]
    pub notify: Option<String>,

    /// Fetch a newer catalogue of prices when a model is missing from it, from LiteLLM or this URL [default: off]
    #[arg(long, env = "PLEAT_REFRESH_CATALOGUE", value_name = "on|off|URL", value_parser = catalogue_source, help_heading = "Operation")]
    pub refresh_catalogue: Option<CatalogueSource>,

    /// What happens to requests under a spending limit, or with a key of `pleat keys`, while the store is down [default: admit]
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

    /// With --trigger cost, cut once the old history has cost this share of what a cut would. Higher values cut less often [default: 420]
    #[arg(long, env = "PLEAT_PATIENCE", value_name = "PERCENT", value_parser = patience, help_heading = "Compaction")]
    pub patience: Option<u64>,

    /// Cut when the history fills this share of what the window has left for it [default: 80]
    #[arg(long, env = "PLEAT_CUT_AT", value_name = "PERCENT", value_parser = percent, help_heading = "Compaction")]
    pub cut_at: Option<u64>,

    /// Cut the history down to this share of the same [default: 40, or half of --cut-at if that is less, and at most 40,000 tokens]
    #[arg(long, env = "PLEAT_CUT_TO", value_name = "PERCENT", value_parser = percent, help_heading = "Compaction")]
    pub cut_to: Option<u64>,
}

impl ThresholdFlags {
    /// What is not given stays as it is in `thresholds`.
    pub fn over(self, mut thresholds: Thresholds) -> anyhow::Result<Thresholds> {
        let usual_cut_to = self.cut_at.map_or(thresholds.cut_to, |cut_at| Thresholds::default().cut_to.min(cut_at / 2));
        thresholds.keep = self.keep.unwrap_or(thresholds.keep);
        thresholds.patience = self.patience.unwrap_or(thresholds.patience);
        thresholds.cut_at = self.cut_at.unwrap_or(thresholds.cut_at);
        thresholds.cut_to = self.cut_to.unwrap_or(usual_cut_to);
        thresholds.most_kept = thresholds.most_kept.filter(|_| self.cut_to.is_none());
        // A cut has to free a third of what it keeps to be worth making.
        let highest = thresholds.cut_at * 3 / 4;
        anyhow::ensure!(
            thresholds.cut_to <= highest,
            "invalid value '{}' for --cut-to: such a cut would free too little; use at most {highest}, or raise --cut-at from {}",
            thresholds.cut_to,
            thresholds.cut_at
        );
        Ok(thresholds)
    }
}

pub fn base_url(setting: &str, text: &str) -> anyhow::Result<BaseUrl> {
    text.parse()
        .map_err(|fix| anyhow::anyhow!("invalid value '{}' for {setting}: {fix}", super::without_password(text)))
}
