//! Installs pleat as a systemd or launchd service, so that it starts at login and after a crash.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, ensure};
use minijinja::HtmlEscape;

use crate::config::service::LAUNCHD_SOCKET;
use crate::settings_file;

pub const ARGUMENTS: [&str; 2] = ["serve", "--enabled"];
const UNITS: [&str; 2] = ["pleat.socket", "pleat.service"];
const NOTICE: &str = "`pleat enable` has written this file, and `pleat disable` removes it.";
const LAUNCHD_LABEL: &str = "pleat";
/// How long the manager waits for pleat to stop. This is longer than pleat's default wait for replies in flight.
const STOP_SECS: u64 = 150;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServiceManager {
    Systemd,
    Launchd,
}

/// The command and environment of the service.
pub struct ServiceDefinition<'a> {
    pub program: &'a str,
    pub address: SocketAddr,
    pub variables: &'a BTreeMap<String, String>,
}

impl ServiceManager {
    pub const OF_THIS_SYSTEM: Self = if cfg!(target_os = "macos") { Self::Launchd } else { Self::Systemd };

    /// Fails if the user's service manager is not running.
    pub fn check(self) -> anyhow::Result<()> {
        match self {
            Self::Systemd => systemctl(&["show-environment"]),
            Self::Launchd => run("launchctl", &["print", &launchd_domain()]),
        }
    }

    pub fn files(self) -> anyhow::Result<Vec<PathBuf>> {
        let folders = directories::BaseDirs::new().context("there is no home folder for the service's files")?;
        Ok(match self {
            Self::Systemd => UNITS.map(|unit| folders.config_dir().join("systemd/user").join(unit)).to_vec(),
            Self::Launchd => vec![folders.home_dir().join(format!("Library/LaunchAgents/{LAUNCHD_LABEL}.plist"))],
        })
    }

    /// The contents of the service's files, in the order of [`Self::files`].
    pub fn texts(self, service: &ServiceDefinition<'_>) -> Vec<String> {
        match self {
            Self::Systemd => vec![socket_unit(service), service_unit(service)],
            Self::Launchd => vec![property_list(service)],
        }
    }

    /// The current contents of the service's files. A missing file gives an empty string.
    pub fn installed_texts(self) -> anyhow::Result<Vec<String>> {
        self.files()?.iter().map(|path| Ok(settings_file::read(path)?.unwrap_or_default())).collect()
    }

    /// Fails if one of the service's files exists and was not written by pleat.
    pub fn check_files_are_free(self) -> anyhow::Result<()> {
        for (path, text) in self.files()?.iter().zip(self.installed_texts()?) {
            ensure!(
                text.is_empty() || text.contains(NOTICE),
                "{} was not written by pleat; move it away first",
                path.display()
            );
        }
        Ok(())
    }

    /// Writes the service's files, and restarts the service.
    pub fn install(self, texts: &[String]) -> anyhow::Result<()> {
        let files = self.files()?;
        files.iter().zip(texts).try_for_each(|(path, text)| settings_file::write(path, text))?;
        match self {
            Self::Systemd => {
                systemctl(&["daemon-reload"])?;
                systemctl(&["enable", UNITS[0], UNITS[1]])?;
                // The socket stays open, so a request that comes during the restart waits for the new process.
                systemctl(&["start", UNITS[0]])?;
                systemctl(&["restart", UNITS[1]])
            }
            Self::Launchd => {
                let _ = run("launchctl", &["bootout", &launchd_target()]);
                files
                    .iter()
                    .try_for_each(|it| run("launchctl", &["bootstrap", &launchd_domain(), &it.to_string_lossy()]))
            }
        }
    }

    /// Stops the service and deletes its files. They are deleted even if the manager does not answer, so that nothing
    /// starts at the next login.
    pub fn uninstall(self) -> anyhow::Result<()> {
        let stopped = match self {
            Self::Systemd => systemctl(&["disable", "--now", UNITS[0], UNITS[1]]),
            Self::Launchd => run("launchctl", &["bootout", &launchd_target()]),
        };
        for path in self.files()?.iter().filter(|path| path.exists()) {
            std::fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))?;
        }
        if self == Self::Systemd {
            let _ = systemctl(&["daemon-reload"]);
        }
        stopped
    }

    /// Whether the manager itself listens on pleat's port.
    pub fn holds_port(self) -> bool {
        match self {
            Self::Systemd => systemctl(&["is-active", "--quiet", UNITS[0]]).is_ok(),
            Self::Launchd => run("launchctl", &["print", &launchd_target()]).is_ok(),
        }
    }

    pub fn how_to_read_log(self) -> String {
        match self {
            Self::Systemd => format!("`journalctl --user -u {}`", UNITS[1]),
            Self::Launchd => launchd_log().display().to_string(),
        }
    }
}

fn socket_unit(service: &ServiceDefinition<'_>) -> String {
    format!(
        "# {NOTICE}\n[Unit]\nDescription=The port of pleat\n\n[Socket]\nListenStream={}\nTriggerLimitIntervalSec=0\n\n\
         [Install]\nWantedBy=sockets.target\n",
        service.address
    )
}

fn service_unit(service: &ServiceDefinition<'_>) -> String {
    let quoted = |text: &str| {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%"))
    };
    let variable = |(name, value)| format!("Environment={}\n", quoted(&format!("{name}={value}")));
    format!(
        "# {NOTICE}\n[Unit]\nDescription=pleat, a proxy for agent harnesses\nRequires={socket}\nAfter={socket}\n\
         StartLimitIntervalSec=0\n\n[Service]\nExecStart={} {}\nExecReload=kill -HUP $MAINPID\nRestart=always\nRestartSec=2\n\
         KillMode=mixed\nTimeoutStopSec={STOP_SECS}\n{}\n[Install]\nWantedBy=default.target\n",
        quoted(service.program),
        ARGUMENTS.join(" "),
        service.variables.iter().map(variable).collect::<String>(),
        socket = UNITS[0],
    )
}

fn property_list(service: &ServiceDefinition<'_>) -> String {
    let string = |text: &str| format!("<string>{}</string>", HtmlEscape(text));
    let arguments: String = [service.program].into_iter().chain(ARGUMENTS).map(string).collect();
    let variable = |(name, value): (&String, &String)| format!("<key>{}</key>{}", HtmlEscape(name), string(value));
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<!-- {NOTICE} -->
<plist version="1.0"><dict>
  <key>Label</key><string>{LAUNCHD_LABEL}</string>
  <key>ProgramArguments</key><array>{arguments}</array>
  <key>EnvironmentVariables</key><dict>{}</dict>
  <key>Sockets</key><dict><key>{LAUNCHD_SOCKET}</key><dict>
    <key>SockNodeName</key><string>{host}</string>
    <key>SockServiceName</key><string>{port}</string>
  </dict></dict>
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><true/>
  <key>ExitTimeOut</key><integer>{STOP_SECS}</integer>
  <key>StandardErrorPath</key>{}
</dict></plist>
"#,
        service.variables.iter().map(variable).collect::<String>(),
        string(&launchd_log().to_string_lossy()),
        host = service.address.ip(),
        port = service.address.port(),
    )
}

fn launchd_log() -> PathBuf {
    std::env::home_dir().unwrap_or_default().join("Library/Logs/pleat.log")
}

fn launchd_domain() -> String {
    #[cfg(unix)]
    return format!("gui/{}", rustix::process::getuid().as_raw());
    #[cfg(not(unix))]
    String::new()
}

fn launchd_target() -> String {
    format!("{}/{LAUNCHD_LABEL}", launchd_domain())
}

fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    run("systemctl", &[&["--user"], arguments].concat())
}

fn run(program: &str, arguments: &[&str]) -> anyhow::Result<()> {
    let output = Command::new(program).args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    let cause = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "`{program} {}` failed: {cause}", arguments.join(" "));
    Ok(())
}
