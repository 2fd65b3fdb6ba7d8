//! `pleat enable`: points the installed harnesses at pleat for good, and starts pleat as the user's own service.

mod saved_flags;
mod service;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::IsTerminal;

use anyhow::{Context, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgMatches, Args};

use super::{print, serve};
use crate::config::{Config, DEFAULT_ADDRESS, FileFlags};
use crate::enable::service_manager::{ARGUMENTS, ServiceManager};
use crate::enable::{EnabledHarness, Enablement, listed};
use crate::harness::{Harness, Wiring};
use crate::proxy::Proxy;
use crate::proxy::about::Destinations;
use crate::settings_file::{self, ChangedFile};
use crate::store::Opener;
use crate::strategy::Strategies;

pub const EXAMPLES: &str = "\
Examples:
  pleat enable                          Send each installed harness through pleat from now on
  pleat enable claude --trigger cost    Enable only Claude Code, with cuts that save money
  pleat enable codex --upstream URL     Put pleat in front of a company's gateway
  pleat enable --no-service             Change only the settings, and start pleat yourself";

#[derive(Args)]
pub struct EnableArguments {
    /// The harnesses to point at pleat [default: all that are installed]
    #[arg(value_name = "HARNESS", ignore_case = true)]
    harnesses: Vec<Harness>,
    /// Change only the harnesses' settings, and print the command that starts pleat
    #[arg(long)]
    no_service: bool,
    /// Show `pleat status` in Claude Code, unless it has a status line [default: ask]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    status_line: Option<bool>,
    #[command(flatten)]
    serve: serve::ServeArguments,
}

pub fn run(arguments: &EnableArguments, matches: &ArgMatches, strategies: Strategies) -> anyhow::Result<()> {
    super::log_only_warnings();
    let earlier = Enablement::read()?;
    let mut enablement = with_new_settings(earlier.clone(), arguments, matches)?;
    if let Some(Err(cause)) = (!arguments.no_service).then(|| ServiceManager::OF_THIS_SYSTEM.check()) {
        bail!(
            "there is no service manager for this user ({cause:#}), so nothing has changed; to start pleat yourself, pass --no-service"
        );
    }
    let mut wirings = wire(&mut enablement, arguments)?;
    let can_add_status_line = wirings.values().any(|wiring| wiring.lacks_status_line);
    if can_add_status_line && enablement.adds_status_line.is_none() {
        enablement.adds_status_line = ask_for_status_line();
        wirings = wire_again(&enablement, &wirings)?;
    }
    let config = Proxy::check(Config::resolve(FileFlags::default(), enablement.settings()?)?, strategies)?;
    let destinations = Destinations::of(&config, &config.store(Opener::Command)?);

    let is_running = service::start(&enablement, earlier.as_ref(), &wirings, &destinations, arguments.no_service)?;
    let mut faults = Vec::new();
    for (&harness, wiring) in &wirings {
        match change_settings(&mut enablement, harness, wiring) {
            Ok(report) => print(&report)?,
            Err(error) => faults.push(format!("{} is not pointed at pleat: {error:#}", harness.title())),
        }
    }
    if faults.len() < wirings.len() {
        print(&closing_message(&enablement, is_running, can_add_status_line)?)?;
    }
    ensure!(faults.is_empty(), "{}. Fix that and run this again, or run `pleat disable`", faults.join("; "));
    Ok(())
}

/// Applies the flags to the earlier enablement, if there is one. A flag that is not given keeps its value.
fn with_new_settings(
    earlier: Option<Enablement>,
    arguments: &EnableArguments,
    matches: &ArgMatches,
) -> anyhow::Result<Enablement> {
    let asked = arguments.serve.flags.listen;
    let mut enablement = earlier.unwrap_or_else(|| Enablement {
        address: asked.unwrap_or(DEFAULT_ADDRESS),
        program: String::new(),
        flags: BTreeMap::new(),
        has_service: false,
        adds_status_line: None,
        harnesses: BTreeMap::new(),
    });
    let address = enablement.address;
    ensure!(
        asked.is_none_or(|asked| asked == address),
        "pleat is enabled on {address}; to change that address, run `pleat disable` first"
    );
    ensure!(
        address.ip().is_loopback() && address.port() != 0,
        "invalid value '{address}' for --listen: use a fixed port on this machine, such as {DEFAULT_ADDRESS}"
    );
    enablement.program = own_path()?;
    super::serve::refuse_tls(matches)?;
    enablement.flags.extend(saved_flags::of(matches)?);
    enablement.has_service |= !arguments.no_service;
    enablement.adds_status_line = arguments.status_line.or(enablement.adds_status_line);
    Ok(enablement)
}

/// Returns the path by which the service starts pleat. It prefers the link on the `PATH`, which a package manager keeps
/// in place across upgrades.
fn own_path() -> anyhow::Result<String> {
    let real = std::env::current_exe().context("cannot find pleat's own file")?;
    let is_this =
        |path: &std::path::PathBuf| path.is_absolute() && same_file::is_same_file(path, &real).unwrap_or(false);
    let path = crate::files::on_path("pleat").filter(is_this).unwrap_or(real.clone());
    Ok(path.to_str().context("pleat's own path is not UTF-8; move the program")?.to_owned())
}

/// Works out each harness's changes, and adds their routes to the enablement. A harness that was enabled before and is
/// not named now keeps its upstreams, but gets the new flags.
fn wire(enablement: &mut Enablement, arguments: &EnableArguments) -> anyhow::Result<BTreeMap<Harness, Wiring>> {
    let mut wirings = BTreeMap::new();
    for harness in Harness::ALL {
        let is_named = arguments.harnesses.contains(&harness);
        let is_chosen = is_named || (arguments.harnesses.is_empty() && harness.is_installed());
        let earlier = enablement.harnesses.get(&harness);
        if !is_chosen && earlier.is_none_or(|earlier| earlier.settings_file != harness.settings_file()) {
            continue;
        }
        let mut own = earlier.cloned().unwrap_or_default();
        // If the user has set another base URL since, that replaces the saved upstream.
        let saved = own.upstream.clone().filter(|_| own.points_at(&enablement.origin()));
        own.upstream = arguments.serve.flags.upstream.clone().filter(|_| is_chosen).or(saved);
        let wiring = match checked_wiring(enablement, harness, &own) {
            Ok(wiring) => wiring,
            Err(error) if is_named => return Err(error.context(format!("cannot enable {}", harness.title()))),
            Err(error) => {
                eprintln!("note: {} is left as it is: {error:#}", harness.title());
                continue;
            }
        };
        let (routes, outranked) = if is_chosen { Default::default() } else { (own.routes, own.outranked) };
        own.routes = wiring.routes.clone().into_iter().chain(routes).collect();
        own.outranked = wiring.outranked.clone().into_iter().chain(outranked).collect();
        if is_chosen {
            (own.settings_file, own.window_by_variables) = (harness.settings_file(), harness.window_by_variables());
        }
        enablement.harnesses.insert(harness, own);
        wirings.insert(harness, wiring);
    }
    if wirings.is_empty() {
        let names = Harness::ALL.map(|harness| harness.to_string()).join(", ");
        bail!("found no harness to point at pleat, so nothing has changed; name one of {names}, or use `pleat run`");
    }
    Ok(wirings)
}

/// Returns the harness's wiring, after checking that every edit can be applied and saved.
fn checked_wiring(enablement: &Enablement, harness: Harness, own: &EnabledHarness) -> anyhow::Result<Wiring> {
    let wiring = enablement.wiring(harness, own.upstream.as_deref())?;
    for (path, edits) in &wiring.edits {
        let (_, new_text) = ChangedFile::plan(path, edits, own.files.iter().find(|file| file.path == *path))?;
        new_text.map_or(Ok(()), |_| settings_file::check_writable(path))?;
    }
    Ok(wiring)
}

fn wire_again(
    enablement: &Enablement,
    wirings: &BTreeMap<Harness, Wiring>,
) -> anyhow::Result<BTreeMap<Harness, Wiring>> {
    let enabled = enablement.harnesses.iter().filter(|(harness, _)| wirings.contains_key(harness));
    enabled.map(|(&harness, own)| Ok((harness, checked_wiring(enablement, harness, own)?))).collect()
}

/// Asks whether to add the status line. Returns `None` if there is no terminal to ask on.
fn ask_for_status_line() -> Option<bool> {
    if !(std::io::stdin().is_terminal() && std::io::stderr().is_terminal()) {
        return None;
    }
    eprint!("Show each session's cost and cuts in Claude Code's status line? [Y/n] ");
    let answer = std::io::stdin().lines().next()?.ok()?.trim().to_lowercase();
    Some(matches!(&*answer, "" | "y" | "yes"))
}

/// Edits a harness's settings files, and returns a description of the changes. Each change is recorded before it is
/// made, so that it can still be undone after a crash.
fn change_settings(enablement: &mut Enablement, harness: Harness, wiring: &Wiring) -> anyhow::Result<String> {
    let own = enablement.harnesses.get(&harness).cloned().unwrap_or_default();
    let mut report = format!("{} goes through pleat to {}.\n", harness.title(), listed(own.routes.values()));
    let mut record = |path: &std::path::Path, file: Option<ChangedFile>| {
        let files = &mut enablement.harnesses.entry(harness).or_default().files;
        files.retain(|other| other.path != path);
        files.extend(file);
        files.sort_by(|one, other| one.path.cmp(&other.path));
        enablement.save()
    };
    for unneeded in own.files.iter().filter(|file| !wiring.edits.contains_key(&file.path)) {
        unneeded.undo()?;
        record(&unneeded.path, None)?;
        writeln!(report, "  {} no longer has pleat's changes.", unneeded.path.display())?;
    }
    for (path, edits) in &wiring.edits {
        let earlier = own.files.iter().find(|file| file.path == *path);
        let (file, text) = ChangedFile::plan(path, edits, earlier)?;
        record(path, Some(file.clone()))?;
        let Some(text) = text else {
            writeln!(report, "  {} needs no change.", path.display())?;
            continue;
        };
        if let Err(error) = settings_file::write(path, &text) {
            record(path, earlier.cloned())?;
            return Err(error);
        }
        writeln!(report, "  {} now has:", path.display())?;
        for edit in file.changes.iter().map(|change| &change.edit) {
            writeln!(report, "    {} {} {}", edit.name(), if edit.is_member { "with" } else { "=" }, edit.value)?;
        }
    }
    wiring.warnings.iter().try_for_each(|warning| writeln!(report, "  Note: {warning}."))?;
    Ok(report)
}

fn closing_message(enablement: &Enablement, is_running: bool, can_add_status_line: bool) -> anyhow::Result<String> {
    let mut text = String::new();
    if crate::files::on_path("copilot").is_some() {
        writeln!(text, "Copilot CLI takes its base URL from a variable; start it with `pleat run -- copilot`.")?;
    }
    if !enablement.flags.is_empty() {
        writeln!(text, "The saved flags are {}.", saved_flags::text(&enablement.flags))?;
    }
    if ["config", "data_dir", "database"].iter().any(|key| enablement.flags.contains_key(*key)) {
        writeln!(text, "`pleat report` needs the same --config, --data-dir and --database to find this ledger.")?;
    }
    if can_add_status_line && enablement.adds_status_line.is_none() {
        writeln!(text, "For each session's cost in Claude Code's status line, run this again with --status-line on.")?;
    }
    writeln!(text, "Restart any harness that is open. `pleat doctor` checks all this, and `pleat disable` undoes it.")?;
    if is_running {
        writeln!(text, "pleat is running, and shows its pages at {}.", enablement.origin())?;
    } else {
        writeln!(text, "The harnesses fail until pleat runs. Start it with:\n  {}", start_command(enablement))?;
    }
    Ok(text)
}

pub(super) fn start_command(enablement: &Enablement) -> String {
    shlex::try_join([&*enablement.program].into_iter().chain(ARGUMENTS)).unwrap_or_default()
}
