//! Ends a run's harness if pleat is killed. The harness would otherwise keep editing files and retrying its calls, and
//! would send its key to whoever takes the port next.
//!
//! The watchdog is pleat's own program in a second process. It reads the harness's process id from a pipe, and acts
//! when the pipe closes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, Signal, System, UpdateKind};

/// This variable is set only in the watchdog's process.
const VARIABLE: &str = "PLEAT_IS_WATCHDOG";
/// The harness and everything that it starts have the watchdog's process id in this variable.
const MARK: &str = "PLEAT_WATCHDOG_ID";
/// The watchdog's name in process lists, which `pkill pleat` must not match.
#[cfg(unix)]
const PROCESS_NAME: &str = "run-watchdog";
/// The time between SIGTERM and SIGKILL, in which a harness saves its session and restores the terminal.
const GRACE: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // Its own process group keeps the terminal's signals away from it.
        #[cfg(unix)]
        {
            use std::os::unix::process::CommandExt;
            command.arg0(PROCESS_NAME).process_group(0);
        }
        command.spawn().map(Self)
    }

    /// The environment variable to start the harness with.
    pub fn mark(&self) -> (&'static str, String) {
        (MARK, self.0.id().to_string())
    }

    pub fn watch(&mut self, process: u32) -> io::Result<()> {
        self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(process.to_string().as_bytes())
    }

    /// Stops the watchdog, because the harness has ended by itself.
    pub fn dismiss(mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn is_this_process() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// The watchdog's main function: waits for pleat to die, and then ends the harness.
pub fn run() {
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/comm", PROCESS_NAME);
    // pleat may be killed before it has written the id.
    let harness = io::read_to_string(io::stdin()).ok().and_then(|id| id.parse().ok());
    let Some(mut tree) = ProcessTree::of(harness) else { return };
    tree.send(Signal::Term);
    let started = Instant::now();
    while !tree.members.is_empty() && started.elapsed() < GRACE {
        std::thread::sleep(CHECK_INTERVAL);
        tree.refresh();
    }
    tree.send(Signal::Kill);
}

/// A process and all its descendants. Harnesses are often started through a wrapper, which may exit first.
struct ProcessTree {
    system: System,
    /// Each process id with its start time, because ids are reused.
    members: HashMap<Pid, u64>,
}

impl ProcessTree {
    /// Finds the harness's processes. The harness itself may already have exited on losing its connection, so its
    /// orphans are found by the variable `MARK`. A daemon has left the terminal's session on purpose, and is spared.
    fn of(harness: Option<Pid>) -> Option<Self> {
        let mut system = System::new().ok()?;
        let with_variables = ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, with_variables);
        let watchdog = system.process(Pid::from_u32(std::process::id()))?;
        let mark = OsString::from(format!("{MARK}={}", watchdog.pid()));
        let is_left_behind = |process: &Process| {
            process.environ().contains(&mark)
                && process.session_id() == watchdog.session_id()
                && process.start_time() >= watchdog.start_time()
        };
        let roots =
            system.processes().values().filter(|process| Some(process.pid()) == harness || is_left_behind(process));
        let members = roots.map(|process| (process.pid(), process.start_time())).collect();
        let mut tree = Self { system, members };
        tree.refresh();
        Some(tree)
    }

    fn refresh(&mut self) {
        let Self { system, members } = self;
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
        let living = || system.processes().values().filter(|process| process.status() != ProcessStatus::Zombie);
        members.retain(|&id, &mut start| living().any(|process| process.pid() == id && process.start_time() == start));
        while let Some(child) = living().find(|process| {
            !members.contains_key(&process.pid()) && process.parent().is_some_and(|it| members.contains_key(&it))
        }) {
            members.insert(child.pid(), child.start_time());
        }
    }

    fn send(&self, signal: Signal) {
        for process in self.members.keys().filter_map(|&id| self.system.process(id)) {
            process.kill_with(signal);
        }
    }
}
