//! `exec:COMMAND`: a strategy in any language. It reads a conversation as JSON and prints a plan; see
//! `docs/writing-a-strategy.md`.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pleat_strategies::{
    Budget, Choices, Conversation, Edit, Failure, Item, ItemTerms, Piece, Plan, Strategy, item_terms, steps,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The input has only gained fields, so its version has not changed.
const INPUT_VERSION: u32 = 1;
const PLAN_VERSION: u32 = 2;
const PLAN_SHAPE: &str = r#"{"version": 2, "drop": [...], "edits": [...], "note": [...]}"#;
const MAX_PLAN_BYTES: u64 = 64 << 20;

pub(super) struct Exec {
    program: String,
    arguments: Vec<String>,
    timeout: Duration,
}

#[derive(Serialize)]
struct CommandInput<'a> {
    version: u32,
    plan_versions: [u32; 1],
    budget: Budget,
    parameters: Map<String, Value>,
    items: Vec<InputItem<'a>>,
    steps: Vec<pleat_strategies::StepBounds>,
}

#[derive(Serialize)]
struct InputItem<'a> {
    #[serde(flatten)]
    item: &'a Item,
    tokens: u64,
    #[serde(flatten)]
    terms: ItemTerms,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// The command's plan: what to drop and what to edit. pleat writes the notes about them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CommandOutput {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    drop: Vec<usize>,
    #[serde(default)]
    edits: Vec<Edit>,
    #[serde(default)]
    note: Vec<Piece>,
}

impl Exec {
    /// Parses the command. It is split into words as a shell would, but run without one.
    pub fn new(command: &str, timeout: Duration) -> Result<Self, String> {
        let words = shlex::split(command).ok_or("the command has an unclosed quote")?;
        let (program, arguments) = words.split_first().ok_or("write a command after exec:")?;
        if !crate::files::is_program(program) {
            return Err(format!("there is no program {program}, here or on the PATH"));
        }
        Ok(Self { program: program.clone(), arguments: arguments.to_vec(), timeout })
    }

    /// The strategy's name in the ledger: the script's name, or else the program's. Other arguments can be secrets, so
    /// only their hash is shown.
    pub fn name(&self) -> String {
        let script = self.arguments.iter().position(|word| Path::new(word).is_file());
        let file = Path::new(script.map_or(&self.program, |index| &self.arguments[index]));
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let others: Vec<&str> =
            (0..).zip(&self.arguments).filter(|(it, _)| Some(*it) != script).map(|(_, word)| &**word).collect();
        match others[..] {
            [] => format!("exec:{name}"),
            _ => format!("exec:{name}#{}", &blake3::hash(others.join("\0").as_bytes()).to_hex()[..6]),
        }
    }

    fn run(&self, input: Vec<u8>) -> Result<Vec<u8>, Failure> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = Running(command.spawn().map_err(|error| format!("cannot start {}: {error}", self.program))?);
        let (mut stdin, output) = child.0.stdin.take().zip(child.0.stdout.take()).ok_or("it has no pipes")?;
        let (deadline, (done, answer)) = (Instant::now() + self.timeout, mpsc::channel());
        // Use threads, because the command can block either pipe indefinitely.
        std::thread::Builder::new().spawn(move || stdin.write_all(&input))?;
        std::thread::Builder::new().spawn(move || {
            let mut printed = Vec::new();
            done.send(output.take(MAX_PLAN_BYTES).read_to_end(&mut printed).map(|_| printed))
        })?;
        let late = || format!("the command gave no plan within {:?}; see --strategy-timeout", self.timeout);
        let printed = answer.recv_timeout(self.timeout).map_err(|_| late())??;
        while Instant::now() < deadline {
            match child.0.try_wait()? {
                Some(status) if status.success() => return Ok(printed),
                Some(status) => return Err(format!("the command failed ({status})").into()),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(late().into())
    }
}

impl Strategy for Exec {
    fn plan(&self, conversation: &Conversation<'_>, budget: Budget) -> Result<Plan, Failure> {
        let items = conversation.items.iter().zip(item_terms(conversation, budget));
        let input = CommandInput {
            version: INPUT_VERSION,
            plan_versions: [PLAN_VERSION],
            budget,
            parameters: conversation.parameters.iter().map(|(name, value)| (name.clone(), typed(value))).collect(),
            items: items.map(|(item, terms)| InputItem { item, tokens: item.tokens(), terms }).collect(),
            steps: steps(conversation, budget),
        };
        let printed = crate::files::text_of(&self.run(serde_json::to_vec(&input)?)?)?;
        let version = parse::<Versioned>(&printed)?.version;
        if version != PLAN_VERSION {
            return Err(format!("the command printed a plan of version {version}, but must print {PLAN_SHAPE}").into());
        }
        let output: CommandOutput = parse(&printed)?;
        let mut choices = Choices::default();
        choices.drop = output.drop;
        choices.edits = output.edits;
        choices.note = output.note;
        Ok(choices.into_plan(conversation, budget)?)
    }
}

/// Converts a parameter's value to a JSON number or boolean if it looks like one, and otherwise to a string.
fn typed(value: &str) -> Value {
    serde_json::from_str(value)
        .ok()
        .filter(|it: &Value| it.is_number() || it.is_boolean())
        .unwrap_or_else(|| value.into())
}

/// Parses the command's output. The parser's own message is not used, because it can quote prompt text.
fn parse<'a, T: Deserialize<'a>>(printed: &'a str) -> Result<T, String> {
    serde_json::from_str(printed).map_err(|error| {
        format!(
            "the command must print {PLAN_SHAPE}, but its output does not match at line {}, column {}",
            error.line(),
            error.column()
        )
    })
}

/// A child process that is killed on drop, together with everything that it started.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            #[cfg(unix)]
            let _ = rustix::process::kill_process_group(
                rustix::process::Pid::from_child(&self.0),
                rustix::process::Signal::KILL,
            );
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}
