//! `pleat disable`: undoes `pleat enable`. It works without a running pleat, its settings or its store.

use super::print;
use crate::enable::service_manager::ServiceManager;
use crate::enable::{Enablement, leftovers, shown};
use crate::settings_file;

pub fn run() -> anyhow::Result<()> {
    let Some(mut enablement) = Enablement::read()? else {
        return match leftovers() {
            Some(fault) => anyhow::bail!(fault),
            None => print("pleat is not enabled, so there is nothing to undo.\n"),
        };
    };
    let address = enablement.address.to_string();
    let (mut report, mut faults) = (String::new(), Vec::new());
    for (harness, own) in &mut enablement.harnesses {
        let routes = own.routes.iter().map(|(name, target)| format!("/{name} stood for {}", shown(target)));
        let routes = routes.collect::<Vec<_>>().join(", ");
        own.files.retain(|file| {
            if let Err(error) = file.undo() {
                faults.push(format!("{error:#}"));
                return true;
            }
            let (title, path) = (harness.title(), file.path.display());
            report += &match settings_file::read(&file.path).ok().flatten() {
                Some(text) if text.contains(&address) => {
                    format!("{title}: {path} still has {address} in a setting that you have edited; restore the provider's address there by hand: {routes}.\n")
                }
                Some(_) => format!("{title}: removed pleat's changes from {path}.\n"),
                None => format!("{title}: removed {path}, which held only pleat's changes.\n"),
            };
            false
        });
    }
    if !faults.is_empty() {
        // Keep the service running for any harness that still points at it.
        enablement.harnesses.retain(|_, own| !own.files.is_empty());
        enablement.save()?;
        print(&report)?;
        anyhow::bail!(
            "{}. Then run `pleat disable` again; until then the service stays on for that harness",
            faults.join("; ")
        );
    }
    report += &match enablement.has_service.then(|| ServiceManager::OF_THIS_SYSTEM.uninstall()) {
        Some(Ok(())) => "The service is stopped and removed.\n".to_owned(),
        Some(Err(error)) => format!("The service may run until you log out: {error:#}\n"),
        None => "If you have started pleat by hand, stop it.\n".to_owned(),
    };
    Enablement::delete()?;
    print(&(report + "Restart any harness that is open. The ledger stays, for `pleat report`.\n"))
}
