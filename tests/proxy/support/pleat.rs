//! The real binary, in a scratch folder.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;

use super::{Api, Message, Provider, Wire};

/// A home folder in which pleat finds nothing but what the test puts there.
#[derive(Clone)]
pub struct Home(Arc<TempDir>);

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub struct Pleat {
    pub home: Home,
    pub port: u16,
    pub child: Child,
    arguments: Vec<String>,
}

impl Home {
    /// With `PLEAT_TEST_POSTGRES` set to a server's URL, each home stores in a new database there.
    pub fn new() -> Self {
        let home = Self(TempDir::new().unwrap().into());
        let Ok(server) = std::env::var("PLEAT_TEST_POSTGRES") else { return home };
        let name = format!("test_{:.16}", blake3::hash(home.0.path().as_os_str().as_encoded_bytes()).to_hex());
        assert!(
            Command::new("psql")
                .args(["-q", &server, "-c", &format!("CREATE DATABASE {name}")])
                .status()
                .unwrap()
                .success()
        );
        home.with("env", format!("PLEAT_DATABASE={}/{name}", server.rsplit_once('/').unwrap().0))
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    /// Its pleats go by a clock that [`Home::move_clock`] moves.
    pub fn with_clock(self) -> Self {
        let variables = std::fs::read_to_string(self.path("env")).unwrap_or_default();
        let clock = self.path("clock");
        self.with("env", format!("{variables}\nPLEAT_TEST_CLOCK={}", clock.display())).with("clock", "0")
    }

    pub fn move_clock(&self, seconds: i64) {
        let offset: i64 = std::fs::read_to_string(self.path("clock")).unwrap().parse().unwrap();
        std::fs::write(self.path("clock.new"), (offset + seconds * 1000).to_string()).unwrap();
        std::fs::rename(self.path("clock.new"), self.path("clock")).unwrap();
    }

    /// With the store that a release wrote in this version of the schema, after these further statements.
    pub fn with_old_store(self, version: u32, statements: &str) -> Self {
        std::fs::create_dir(self.path("data")).unwrap();
        self.sql(&(std::fs::read_to_string(fixture(&format!("store-{version}.sql"))).unwrap() + statements));
        self
    }

    /// Runs statements in its store, whichever kind that is.
    #[track_caller]
    pub fn sql(&self, statements: &str) {
        self.try_sql(statements).unwrap();
    }

    pub fn try_sql(&self, statements: &str) -> Result<(), String> {
        let variables = std::fs::read_to_string(self.path("env")).unwrap_or_default();
        if let Some(url) = variables.lines().find_map(|line| line.strip_prefix("PLEAT_DATABASE=")) {
            let ran = finish(Command::new("psql").args(["-q", "-v", "ON_ERROR_STOP=1", url]), statements.as_bytes());
            return if ran.code == Some(0) { Ok(()) } else { Err(ran.err) };
        }
        let store = rusqlite::Connection::open(self.path("data/pleat.db"));
        store.and_then(|store| store.execute_batch(statements)).map_err(|error| error.to_string())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The file `pleat.toml` is named as the settings, and the file `env` can set more variables.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_pleat").as_ref(), arguments)
    }

    pub fn command_of(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.0.path()).env_clear().env("HOME", self.0.path());
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("PLEAT_DATA_DIR", self.path("data"))
            .env("HF_HUB_OFFLINE", "1");
        if self.path("pleat.toml").exists() {
            command.env("PLEAT_CONFIG", self.path("pleat.toml"));
        }
        let own = std::fs::read_to_string(self.path("env")).unwrap_or_default();
        command.envs(own.lines().filter_map(|line| line.split_once('=')));
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        finish(&mut self.command(arguments), b"")
    }

    /// The text of every file below `folder`.
    pub fn contents(&self, folder: &str) -> String {
        let files = walkdir::WalkDir::new(self.path(folder)).into_iter().flatten();
        files
            .filter_map(|file| std::fs::read(file.path()).ok())
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            .collect()
    }
}

pub fn finish(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    pub fn fails_with(&self, parts: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2 | 127)), "{:?} {} {}", self.code, self.out, self.err);
        super::assert_has(&self.err, parts);
    }
}

impl Pleat {
    pub fn new(provider: &Provider, flags: &[&str]) -> Self {
        Self::at(Home::new(), &[&["--upstream", &provider.url], flags].concat())
    }

    pub fn with_clock(provider: &Provider, flags: &[&str]) -> Self {
        Self::at(Home::new().with_clock(), &[&["--upstream", &provider.url], flags].concat())
    }

    pub fn configured(provider: &Provider, config: &str) -> Self {
        Self::at(Home::new().with("pleat.toml", config.replace("URL", &provider.url)), &[])
    }

    /// It holds the provider's key, and `config` names its clients.
    pub fn holding(provider: &Provider, config: &str) -> Self {
        let upstream = format!("[upstreams.main]\nurl = '{}'\nkey_file = 'key'\n", provider.url);
        Self::at(Home::new().with("pleat.toml", upstream + config).with("key", "sk-held\n"), &[])
    }

    /// Itself and, under `PLEAT_TEST_POSTGRES`, two more with the same settings and database.
    pub fn with_replicas(self) -> Vec<Self> {
        let count = if std::env::var_os("PLEAT_TEST_POSTGRES").is_some() { 2 } else { 0 };
        let others: Vec<Self> = (0..count).map(|_| self.replica()).collect();
        [self].into_iter().chain(others).collect()
    }

    fn replica(&self) -> Self {
        let copy = |home: Home, name| home.with(name, std::fs::read(self.home.path(name)).unwrap_or_default());
        let home = ["pleat.toml", "key", "env"].into_iter().fold(Home(TempDir::new().unwrap().into()), copy);
        let (child, port) = start(&home, &self.arguments);
        Self { home, port, child, arguments: self.arguments.clone() }
    }

    /// Another server in the same home, with these flags as well.
    pub fn beside(&self, more: &[&str]) -> Self {
        let arguments: Vec<String> =
            self.arguments.iter().cloned().chain(more.iter().map(|&it| it.to_owned())).collect();
        let (child, port) = start(&self.home, &arguments);
        Self { home: self.home.clone(), port, child, arguments }
    }

    pub fn at(home: Home, flags: &[&str]) -> Self {
        let listen = if flags.contains(&"--listen") { &[][..] } else { &["--listen", "127.0.0.1:0"] };
        let arguments: Vec<String> = [&["serve"], listen, flags].concat().into_iter().map(str::to_owned).collect();
        let (child, port) = start(&home, &arguments);
        Self { home, port, child, arguments }
    }

    /// With SIGKILL.
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    pub fn restart_with(&mut self, more: &[&str]) {
        self.kill();
        let more = more.iter().map(|flag| (*flag).to_owned());
        (self.child, self.port) = start(&self.home, &self.arguments.iter().cloned().chain(more).collect::<Vec<_>>());
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// As a stopped proxy would. It must have served a request, so that its journal has a folder.
    pub fn leave_in_journal(&self, lines: &str) {
        let entries = std::fs::read_dir(self.home.path("data")).unwrap().flatten();
        let mut journals = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("journal"));
        let folder = journals.next().unwrap().path();
        std::fs::write(folder.join("half"), lines).unwrap();
        let name = format!("1-{:.8}.v1-jsonl", blake3::hash(lines.as_bytes()).to_hex());
        std::fs::rename(folder.join("half"), folder.join(name)).unwrap();
    }

    pub fn open(&self, target: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Wire {
        let mut wire = Wire::connect(self.port).unwrap();
        wire.request(target, headers, body.as_ref());
        wire
    }

    pub fn call(&self, target: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Message {
        self.open(target, headers, body).read().unwrap_or_else(|error| panic!("{error}\n{}", self.log()))
    }

    pub fn post(&self, api: Api, body: &Value) -> Message {
        self.call(api.target(), &[], body.to_string())
    }

    #[track_caller]
    pub fn ok(&self, api: Api, body: &Value) -> Message {
        let reply = self.post(api, body);
        assert_eq!(reply.status(), 200, "{}\n{}", reply.text(), self.log());
        reply
    }

    /// The sum of the series of a metric that have all of these labels.
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let text = self.call("GET /metrics", &[], "").text();
        let is_wanted = |line: &&str| {
            line.split(['{', ' ']).next() == Some(name)
                && labels.iter().all(|(key, value)| line.contains(&format!("{key}=\"{value}\"")))
        };
        text.lines().filter(is_wanted).map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn cuts(&self) -> usize {
        self.metric("pleat_cuts_total", &[]) as usize
    }

    /// Input, cache read, cache write and output.
    pub fn tokens(&self) -> [u64; 4] {
        ["input", "cache_read", "cache_write", "output"]
            .map(|kind| self.metric("pleat_tokens_total", &[("kind", kind)]) as u64)
    }

    pub fn report(&self, flags: &[&str]) -> Value {
        self.home.run(&[&["report", "--json"], flags].concat()).json()
    }

    /// One figure of the report, for each name of a dimension.
    pub fn figures(&self, by: &str, figure: &str) -> Value {
        let rows = self.report(&["--by", by])["rows"].take();
        let rows = rows.as_array().unwrap().iter();
        rows.map(|row| (row["name"].as_str().unwrap_or_default(), row[figure].clone())).collect()
    }

    /// Every round-trip, as `report --each` exports it.
    pub fn trips(&self) -> Vec<Value> {
        let lines = self.home.run(&["report", "--each", "--json"]).out;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn total(&self) -> Value {
        self.report(&[])["total"].take()
    }

    pub fn cost(&self) -> f64 {
        self.total()["cost_usd"].as_f64().unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.path("log")).unwrap_or_default()
    }
}

impl Drop for Pleat {
    fn drop(&mut self) {
        self.kill();
        assert!(std::thread::panicking() || !self.log().contains("panicked"), "{}", self.log());
    }
}

fn start(home: &Home, arguments: &[String]) -> (Child, u16) {
    let log = std::fs::File::options().create(true).append(true).open(home.path("log")).unwrap();
    let mut command = home.command(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let mut greeting = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut greeting).unwrap();
    let port = greeting.split([':', ',']).nth(2).and_then(|port| port.parse().ok());
    (
        child,
        port.unwrap_or_else(|| panic!("pleat did not start: {}", std::fs::read_to_string(home.path("log")).unwrap())),
    )
}

#[cfg(unix)]
pub fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Edits the settings and has them read again. Returns what the log says of it.
#[cfg(unix)]
pub fn reload(pleat: &Pleat, edit: impl Fn(String) -> String) -> String {
    let path = pleat.home.path("pleat.toml");
    std::fs::write(&path, edit(std::fs::read_to_string(&path).unwrap())).unwrap();
    let verdicts =
        || pleat.log().lines().filter(|line| line.contains("settings")).map(str::to_owned).collect::<Vec<_>>();
    let before = verdicts().len();
    signal(&pleat.child, rustix::process::Signal::HUP);
    super::eventually("the reload is logged", || verdicts().len() > before);
    verdicts().pop().unwrap()
}
