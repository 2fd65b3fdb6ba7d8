//! `pleat doctor`: checks the service, its store and each harness's settings. It calls no model.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use serde::Serialize;

use super::enable::start_command;
use super::table::plain;
use super::{block_on, print};
use crate::config::{Config, FileFlags};
use crate::enable::probe::PortHolder;
use crate::enable::service_manager::ServiceManager;
use crate::enable::{EnabledHarness, Enablement, leftovers, listed, shown};
use crate::harness::{Harness, Launch, Redirects};
use crate::proxy::about::{About, Build};
use crate::settings_file;
use crate::store::Opener;
use crate::upstream::leads_to;

#[derive(Args)]
pub struct DoctorArguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    /// The result of the check. For a fault, it ends with the remedy.
    message: String,
}

/// The result of a check, or a fault with its remedy.
type Finding = anyhow::Result<String>;

pub fn run(arguments: &DoctorArguments) -> anyhow::Result<ExitCode> {
    let enablement = Enablement::read().and_then(|it| {
        it.with_context(|| leftovers().unwrap_or("pleat is not enabled; run `pleat enable`".to_owned()))
    });
    let findings = match enablement {
        Ok(enablement) => examine(&enablement)?,
        Err(fault) => vec![("service".to_owned(), Err(fault))],
    };
    let check = |(name, finding): (String, Finding)| Check {
        name,
        ok: finding.is_ok(),
        message: plain(&finding.unwrap_or_else(|fault| format!("{fault:#}"))),
    };
    let checks: Vec<Check> = findings.into_iter().map(check).collect();
    let is_well = checks.iter().all(|check| check.ok);
    let line = |it: &Check| format!("{:<5}  {:<8}  {}.\n", if it.ok { "ok" } else { "FAULT" }, it.name, it.message);
    print(&match arguments.json {
        true => format!("{}\n", serde_json::json!({"ok": is_well, "checks": checks})),
        false => checks.iter().map(line).collect(),
    })?;
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(enablement: &Enablement) -> anyhow::Result<Vec<(String, Finding)>> {
    let holder = block_on(async { Ok(PortHolder::of(enablement.address).await) })?;
    let about = if let PortHolder::Service(about) = &holder { Some(about) } else { None };
    let mut findings =
        vec![("service".to_owned(), service(enablement, &holder)), ("version".to_owned(), version(enablement, about))];
    match enablement.settings().and_then(|file| Config::resolve(FileFlags::default(), file)) {
        Ok(config) => findings.push(("store".to_owned(), store(enablement, &config, about))),
        Err(fault) => {
            findings.push(("settings".to_owned(), Err(fault)));
            return Ok(findings);
        }
    }
    for harness in Harness::ALL {
        let finding = match enablement.harnesses.get(&harness) {
            Some(own) => destination(enablement, harness, own),
            None if harness.is_installed() => {
                Ok(format!("{} is not enabled, so it calls its provider directly", harness.title()))
            }
            None => continue,
        };
        findings.push((harness.to_string(), finding));
    }
    Ok(findings)
}

fn how_to_start(enablement: &Enablement) -> String {
    if enablement.has_service { "`pleat enable`".to_owned() } else { format!("`{}`", start_command(enablement)) }
}

fn service(enablement: &Enablement, holder: &PortHolder) -> Finding {
    let (manager, address) = (ServiceManager::OF_THIS_SYSTEM, enablement.address);
    match (holder, holder.stranger()) {
        (PortHolder::Service(_), _) => Ok(format!("pleat answers on {address}, and runs in your account")),
        (PortHolder::OtherProgram, _) if enablement.has_service && manager.holds_port() => {
            anyhow::bail!("pleat does not start; see {}, and then run `pleat enable`", manager.how_to_read_log())
        }
        (_, Some(stranger)) => anyhow::bail!(
            "{stranger} is listening on {address}, and receives your harnesses' calls; stop it, or run `pleat disable` \
             and then `pleat enable --listen` with another port"
        ),
        (_, None) => anyhow::bail!(
            "pleat is not running on {address}, so the harnesses fail; start it with {}, or run `pleat disable`",
            how_to_start(enablement)
        ),
    }
}

fn version(enablement: &Enablement, about: Option<&About>) -> Finding {
    let (program, own_version) = (&enablement.program, env!("CARGO_PKG_VERSION"));
    let installed = Build::of(Path::new(program));
    anyhow::ensure!(installed.is_some(), "the service's program {program} is gone; run `pleat enable`");
    if let Some(about) = about.filter(|about| about.build != installed) {
        anyhow::bail!(
            "an old binary of version {} is still running, although {program} has been replaced; restart it with {}",
            about.version,
            how_to_start(enablement)
        );
    }
    let running = about.map_or(own_version, |about| &about.version);
    anyhow::ensure!(
        running == own_version,
        "the service runs {program} of version {running}, and this is version {own_version}; run `pleat enable`"
    );
    Ok(format!("{program} is version {running}"))
}

fn store(enablement: &Enablement, config: &Config, about: Option<&About>) -> Finding {
    let store = config.store(Opener::Command)?;
    let write_to_folder = || {
        let mut file = crate::files::trial_file_in(&config.data_dir)?;
        file.write_all(&[0; 4096])?;
        file.sync_all()
    };
    let remedy =
        "free some disk space or give your account write access there, or pass another --data-dir to `pleat enable`";
    if let Err(error) = write_to_folder() {
        anyhow::bail!("the store's folder {} cannot be written: {}; {remedy}", config.data_dir.display(), error.kind());
    }
    if let Err(error) = block_on(async { Ok(store.check_writable().await?) }) {
        anyhow::bail!("the store {} cannot be written: {error}; {remedy}", store.name());
    }
    anyhow::ensure!(
        !about.is_some_and(|about| about.store_is_failing),
        "the service cannot use the store {}; fix the error that its log shows, and run this again",
        store.name()
    );
    if let Some(other) = about.map(|about| &about.destinations.store).filter(|other| **other != store.name()) {
        anyhow::bail!(
            "the running pleat still writes to the store {other}; restart it with {}",
            how_to_start(enablement)
        );
    }
    Ok(format!("{} can be written", store.name()))
}

/// Checks where the harness's calls would go if it were started from this shell and this folder.
fn destination(enablement: &Enablement, harness: Harness, own: &EnabledHarness) -> Finding {
    let (title, origin) = (harness.title(), enablement.origin());
    let variables = harness.overriding_variables();
    let (condition, remedy) = match variables.join(" and ") {
        names if names.is_empty() => (String::new(), format!("run `pleat enable {harness}`")),
        names => {
            (format!("with {names} set, "), format!("unset {names}, or run `pleat enable {harness}` in this shell"))
        }
    };
    let file = harness.settings_file();
    anyhow::ensure!(
        file == own.settings_file,
        "{condition}{title} reads {}, and so bypasses pleat; {remedy}",
        file.display()
    );

    let wiring = enablement.wiring(harness, own.upstream.as_deref())?;
    // A base URL variable is fine if pleat's setting overrides it, because the service then forwards to that URL.
    let is_followed = |route: &String| {
        let (now, then) = (wiring.outranked.get(route), own.outranked.get(route));
        now.zip(then).is_some_and(|(now, then)| now.name == then.name && now.known_value.is_some())
    };
    let real =
        own.routes.iter().map(|(route, url)| wiring.routes.get(route).filter(|_| is_followed(route)).unwrap_or(url));
    let (wanted, real) = (listed(wiring.routes.values()), listed(real));
    for (path, edits) in &wiring.edits {
        let settings = settings_file::parse(path, &settings_file::read(path)?.unwrap_or_default())?;
        let Some(edit) = edits.iter().find(|edit| !edit.holds_in(&settings)) else { continue };
        let (name, path) = (edit.name(), path.display());
        if name.to_ascii_lowercase().ends_with("no_proxy") {
            anyhow::bail!(
                "{title} would send its calls to the proxy in HTTPS_PROXY or HTTP_PROXY, which cannot reach pleat; add \
                 127.0.0.1 to NO_PROXY, or run `pleat enable {harness}`"
            );
        }
        // A custom upstream turns some features off. The next check reports that, with a better message.
        if wanted == real || edit.value.as_str().is_some_and(|url| leads_to(url, &origin)) {
            anyhow::bail!(
                "{condition}{title} needs {name} = {} in {path}, which has {}; {remedy}",
                edit.value,
                settings_file::find(&settings, &edit.keys)
                    .map_or("none".to_owned(), |it| shown(it.as_str().unwrap_or("another value")))
            );
        }
    }
    anyhow::ensure!(
        wanted == real,
        "{condition}{title} is meant to reach {wanted}, but pleat was enabled for {real}; {remedy}"
    );

    let launch = Launch::new(harness.to_string().into(), Vec::new(), origin.clone(), None, Redirects::default())?;
    if let Some(other) = launch.routes.values().find(|url| !leads_to(url, &origin)) {
        let reasons = launch.bypasses.join(", and ");
        anyhow::ensure!(reasons.is_empty(), "{condition}{title} does not go through pleat from this folder: {reasons}");
        let cause = match launch.warnings.join(", and ") {
            warnings if warnings.is_empty() => "a project's settings override yours".to_owned(),
            warnings => warnings,
        };
        anyhow::bail!(
            "{condition}{title} goes straight to {} from this folder: {cause}; remove that setting, or use `pleat run`",
            shown(other)
        );
    }
    Ok(format!("{condition}{title} goes through pleat to {real}"))
}
