//! `pleat serve`: runs the proxy until it is stopped, and reloads its settings on SIGHUP.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::parser::ValueSource::CommandLine;
use clap::{ArgMatches, Args, FromArgMatches};
use listenfd::ListenFd;

use super::signals::{Hangups, Stops};
use crate::config::service::Service;
use crate::config::{Config, File, FileFlags, Flags};
use crate::enable::Enablement;
use crate::harness::export_line;
use crate::proxy::{self, ME_PATH, Proxy};
use crate::runtime::blocking;
use crate::spend::Spans;
use crate::strategy::Strategies;

pub const EXAMPLES: &str = "\
Examples:
  pleat serve --upstream anthropic              Listen on 127.0.0.1:8787
  pleat serve --upstream ollama --window 32k    Keep prompts inside a local model's window
  pleat serve --config pleat.toml               Serve a team, with its keys and limits";

const SERVICE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct ServerArguments {
    /// Run as the service for the harnesses of `pleat enable`, with the address and flags that it saved
    #[arg(long)]
    enabled: bool,
    #[command(flatten)]
    serve: ServeArguments,
}

#[derive(Args)]
#[group(skip)]
pub struct ServeArguments {
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub places: FileFlags,
}

/// Warns of secrets on the command line, which other users of the machine can read.
pub fn warn_of_exposed_secrets(matches: &ArgMatches) {
    for name in exposed_secrets(matches) {
        tracing::warn!(
            "other users of this machine can read the secret in --{}; set PLEAT_{} instead",
            name.replace('_', "-"),
            name.to_ascii_uppercase()
        );
    }
}

/// The flags on the command line that have a secret in their value.
pub fn exposed_secrets(matches: &ArgMatches) -> impl Iterator<Item = &'static str> {
    let has_password = |text: &str| reqwest::Url::parse(text).is_ok_and(|url| url.password().is_some());
    ["admin_token", "notify", "database", "upstream"].into_iter().filter(move |&name| {
        let given = matches.get_one::<String>(name).filter(|_| matches.value_source(name) == Some(CommandLine));
        given.is_some_and(|text| matches!(name, "admin_token" | "notify") || has_password(text))
    })
}

/// Rejects the TLS flags, because the harnesses that pleat configures use plain HTTP. The variables are ignored, since
/// they may be meant for a server.
pub fn refuse_tls(matches: &ArgMatches) -> anyhow::Result<()> {
    let has_tls = ["tls_cert", "tls_key"].iter().any(|name| matches.value_source(name) == Some(CommandLine));
    anyhow::ensure!(!has_tls, "only `pleat serve` speaks TLS; leave out --tls-cert and --tls-key");
    Ok(())
}

/// Applies the flags and variables over the file's settings.
pub fn overlay(file: &mut File, matches: &ArgMatches) -> anyhow::Result<()> {
    matches.ids().for_each(|id| file.origins.override_key(id.as_str()));
    Ok(file.flags.update_from_arg_matches(matches)?)
}

/// Reads the settings that `serve` starts with. Other commands ignore a `pleat.toml` in the working folder, but here
/// that is an error, so that a server never runs without its clients and limits by mistake.
pub fn starting_config(places: &FileFlags, matches: &ArgMatches) -> anyhow::Result<Config> {
    anyhow::ensure!(
        !File::ignores_local_file(places.config.as_deref()),
        "this folder has a pleat.toml, which pleat reads only if you name it. If the file is yours, pass --config \
         pleat.toml. If it is not, start pleat in another folder"
    );
    Config::resolve(places.clone(), read_file(places, matches)?)
}

fn read_file(places: &FileFlags, matches: &ArgMatches) -> anyhow::Result<File> {
    let mut file = File::find(places.config.as_deref())?;
    overlay(&mut file, matches)?;
    Ok(file)
}

/// Reads the settings of the user's own service. Flags on the command line still override them.
fn read_service_file(matches: &ArgMatches) -> anyhow::Result<File> {
    let mut file = Enablement::read()?.context("pleat is not enabled; run `pleat enable` first")?.settings()?;
    let address = file.flags.listen;
    overlay(&mut file, matches)?;
    // These two cannot be overridden: the harnesses' settings contain the address, and each has its own upstream.
    (file.flags.listen, file.flags.upstream) = (address, None);
    Ok(file)
}

/// Completes when `pleat enable` has saved new settings, or a harness's own window has changed.
async fn next_change_of_service(known: &mut Option<(Enablement, Service)>) {
    loop {
        tokio::time::sleep(SERVICE_CHECK_INTERVAL).await;
        if let Some(new) = blocking(state_of_service).filter(|new| Some(new) != known.as_ref()) {
            *known = Some(new);
            return;
        }
    }
}

fn state_of_service() -> Option<(Enablement, Service)> {
    let enablement = Enablement::read().ok()??;
    let service = enablement.service();
    Some((enablement, service))
}

pub fn run(arguments: ServerArguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<()> {
    // This changes the environment, so it comes before any thread starts.
    let inherited = ListenFd::from_env();
    let ServerArguments { enabled, serve: arguments } = arguments;
    let mut service = enabled.then(state_of_service).flatten();
    let (config, places) = if enabled {
        (Config::resolve(FileFlags::default(), read_service_file(matches)?)?, FileFlags::default())
    } else {
        let config = starting_config(&arguments.places, matches)?;
        // Pin the path, so that a reload does not fall back to another file if this one goes missing.
        let places = FileFlags { config: config.origins.file.clone(), ..arguments.places };
        (config, places)
    };
    let read = || if enabled { read_service_file(matches) } else { read_file(&places, matches) };
    super::start_logging("info", config.log_format, None);
    warn_of_exposed_secrets(matches);
    let proxy = Arc::new(Proxy::new(config, strategies.clone(), None, Spans::from_environment())?);
    super::block_on(async {
        let stops = Stops::listen()?;
        let mut hangups = Hangups::listen()?;
        let listener = proxy::inherit_or_bind(inherited, proxy.settings().config.listen)?;
        proxy.open_store().await?;
        let _ = super::print(&greeting(&proxy, listener.local_addr()?));
        let stop = async {
            stops.next().await;
            tracing::info!("stopping once the replies in flight have ended; a second signal stops at once");
        };
        let reloading = async {
            loop {
                tokio::select! {
                    () = hangups.next() => {}
                    () = next_change_of_service(&mut service), if enabled => {}
                }
                proxy.reload(&places, read, strategies.clone()).await;
            }
        };
        tokio::select! {
            lost = proxy::serve(proxy.clone(), listener, stop, stops.next()) => match lost {
                Some(lost) => anyhow::bail!("{lost}; the log above lists each lost record"),
                None => Ok(()),
            },
            never = reloading => never,
        }
    })
}

/// The URL at which this machine reaches a listener.
pub fn origin(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

fn greeting(proxy: &Proxy, address: SocketAddr) -> String {
    let config = &proxy.settings().config;
    let origin = origin(address);
    let origin = if config.tls.is_some() { origin.replacen("http", "https", 1) } else { origin };
    if config.service.is_some() {
        // Print no token: a service's output goes to a log that others may read, and its owner needs none.
        return format!("pleat is listening on {origin}, where it also shows its pages.\n");
    }
    let pages = proxy.page_address(&origin, "/", &[]);
    let mut text = format!("pleat is listening on {origin}, where it also shows its pages:\n  {pages}\n");
    for upstream in &config.upstreams {
        let export = export_line(&upstream.address, &config.base_of(upstream, &origin));
        let name = if config.upstreams.len() > 1 { format!(" ({})", upstream.name) } else { String::new() };
        let _ = writeln!(text, "To send a harness through it to {}{name}:\n  {export}", upstream.address);
    }
    if config.needs_keys {
        let _ = writeln!(
            text,
            "Each request needs a client's key. With that key, {origin}{ME_PATH} shows what is left to spend."
        );
    }
    text
}
