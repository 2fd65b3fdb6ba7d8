//! Starts the service, which must happen before any harness is pointed at it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use crate::cli::block_on;
use crate::enable::Enablement;
use crate::enable::probe::PortHolder;
use crate::enable::service_manager::{ServiceDefinition, ServiceManager};
use crate::harness::{Harness, Wiring};
use crate::proxy::about::{About, Build, Destinations};

const START_WAIT: Duration = Duration::from_secs(15);
/// A service does not inherit the shell's variables. It needs these to find its folders, its commands and its
/// upstreams.
const KEPT_VARIABLES: [&str; 15] = [
    "ALL_PROXY",
    "HF_HOME",
    "HF_HUB_OFFLINE",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "PATH",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "all_proxy",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];

/// Saves the enablement and, unless `no_service`, has the service manager run it. If that fails, everything is
/// restored. Returns whether pleat is running.
pub(super) fn start(
    enablement: &Enablement,
    earlier: Option<&Enablement>,
    wirings: &BTreeMap<Harness, Wiring>,
    destinations: &Destinations,
    no_service: bool,
) -> anyhow::Result<bool> {
    let (manager, address) = (ServiceManager::OF_THIS_SYSTEM, enablement.address);
    let had_service = earlier.is_some_and(|earlier| earlier.has_service);
    let holder = holder_of(address)?;
    if let Some(stranger) = holder.stranger().filter(|_| !(had_service && manager.holds_port())) {
        let first = if earlier.is_some() { "run `pleat disable` and " } else { "" };
        bail!(
            "{stranger} listens on {address} and would get your keys; stop it, or {first}choose another port with --listen"
        );
    }
    let about = if let PortHolder::Service(about) = holder { Some(about) } else { None };
    if no_service {
        enablement.save()?;
        return about.map_or(Ok(false), |about| wait_for_reload(address, &about, destinations).map(|()| true));
    }
    ensure!(
        had_service || about.is_none(),
        "the pleat that you started by hand is listening on {address}; stop it first"
    );
    manager.check_files_are_free()?;

    let of_shell = KEPT_VARIABLES.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let variables = of_shell.chain(wirings.values().flat_map(|wiring| wiring.service_variables.clone())).collect();
    let texts = manager.texts(&ServiceDefinition { program: &enablement.program, address, variables: &variables });
    let earlier_texts = manager.installed_texts()?;
    let is_current = about.is_some_and(|about| about.build == Build::of_this_process());
    if is_current && texts == earlier_texts && earlier == Some(enablement) {
        return Ok(true);
    }
    enablement.save()?;
    let Err(error) = manager.install(&texts).and_then(|()| wait_for_answer(manager, address)) else { return Ok(true) };
    earlier.map_or_else(Enablement::delete, Enablement::save)?;
    // Ignore a failure of the rollback, because the first error is the one to report.
    let _ = if had_service { manager.install(&earlier_texts) } else { manager.uninstall() };
    Err(error.context("the service did not start, so nothing has changed"))
}

fn wait_for_answer(manager: ServiceManager, address: SocketAddr) -> anyhow::Result<()> {
    ensure!(
        wait_for_service(address, |_| true)?,
        "pleat does not answer on {address}; see {}",
        manager.how_to_read_log()
    );
    Ok(())
}

/// Waits until a running pleat has picked up the new routes. It does that by itself, but a new store needs a restart.
fn wait_for_reload(address: SocketAddr, about: &About, wanted: &Destinations) -> anyhow::Result<()> {
    if about.destinations.store != wanted.store || about.build != Build::of_this_process() {
        eprintln!("note: restart the pleat that is running, because it still uses its old program or store");
    }
    ensure!(
        wait_for_service(address, |about| about.destinations.upstreams == wanted.upstreams)?,
        "the pleat on {address} has not loaded the new settings; stop it, and run this again"
    );
    Ok(())
}

/// Waits until the service gives an answer that `is_ready` accepts. Returns false on a timeout.
fn wait_for_service(address: SocketAddr, is_ready: impl Fn(&About) -> bool) -> anyhow::Result<bool> {
    let started = Instant::now();
    while !matches!(holder_of(address)?, PortHolder::Service(about) if is_ready(&about)) {
        if started.elapsed() >= START_WAIT {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(true)
}

fn holder_of(address: SocketAddr) -> anyhow::Result<PortHolder> {
    block_on(async { Ok(PortHolder::of(address).await) })
}
