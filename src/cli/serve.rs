//! `pleat serve`

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;

use clap::{ArgMatches, Args, FromArgMatches};

use super::signals::Stops;
use crate::config::{Config, File, Flags, Places};
use crate::harness::variables_for;
use crate::proxy::{self, Proxy};
use crate::strategy::Strategies;

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    pub places: Places,
}

/// Lays the flags and variables over the file's settings.
pub fn overlay(file: &mut File, matches: &ArgMatches) -> anyhow::Result<()> {
    Ok(file.flags.update_from_arg_matches(matches)?)
}

pub fn run(arguments: Arguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<()> {
    super::start_logging("info", None);
    let mut file = File::find(arguments.places.config.as_deref(), true)?;
    overlay(&mut file, matches)?;
    let proxy = Arc::new(Proxy::new(Config::resolve(arguments.places, file)?, strategies)?);
    super::block_on(async {
        let stops = Stops::listen()?;
        let listener = proxy::bind(proxy.settings().config.listen)?;
        proxy.open_store().await?;
        let _ = super::print(&greeting(&proxy.settings().config, listener.local_addr()?));
        let stop = async {
            stops.next().await;
            tracing::info!("stopping once the replies in flight have ended; a second signal stops at once");
        };
        proxy::serve(proxy.clone(), listener, stop, stops.next()).await;
        Ok(())
    })
}

/// The URL at which this machine reaches a listener.
pub fn origin(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

fn greeting(config: &Config, address: SocketAddr) -> String {
    let origin = origin(address);
    let mut text = format!("pleat is listening on {origin}, where it also shows its pages.\n");
    for upstream in &config.upstreams {
        let is_default = config.default_upstream.as_ref().is_some_and(|default| Arc::ptr_eq(default, upstream));
        let base = if is_default { origin.clone() } else { format!("{origin}/{}", upstream.name) };
        let _ = writeln!(text, "To send a harness through it to {}:", upstream.address);
        let own = variables_for(&upstream.address, &base).into_iter().map(|(name, url)| format!(" {name}={url}"));
        let _ =
            writeln!(text, "  export{} OPENAI_BASE_URL={base}/v1 ANTHROPIC_BASE_URL={base}", own.collect::<String>());
    }
    text
}
