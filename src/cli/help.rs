//! Lays out the help. `--help` lists everything. `-h` shows the examples and what most people need, on one screen.

use clap::{Arg, Command};

pub const EXAMPLES: &str = "\
Examples:
  pleat demo                          Try it without a key
  pleat run -- claude                 Run one session through pleat
  pleat report --by model             See what was spent";

/// Puts the examples before the flags.
const TEMPLATE: &str = "{about-with-newline}\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";

/// The subcommands that `pleat -h` shows.
const COMMON_COMMANDS: [&str; 8] = ["serve", "run", "enable", "status", "count", "compare", "report", "demo"];

/// For each subcommand that has more flags than fit a screen, those that `-h` shows.
const COMMON_FLAGS: [(&str, &[&str]); 10] = [
    ("run", &["upstream", "trigger", "session-usd"]),
    ("enable", &["no-service", "trigger", "upstream"]),
    ("serve", &["upstream", "listen", "trigger", "window", "config"]),
    ("check", &["config"]),
    ("keys", &["config"]),
    ("count", &["model", "window", "json"]),
    ("compact", &["strategy", "window", "budget"]),
    ("compare", &["strategy", "window", "json", "html"]),
    ("outcomes", &["by", "against", "json", "html"]),
    ("report", &["by", "during", "since", "until", "json", "csv"]),
];

/// Flags that these subcommands share with `serve` but reject, so that their help does not offer them.
const COMMANDS_WITHOUT_TLS: [&str; 2] = ["run", "enable"];
const TLS_FLAGS: [&str; 2] = ["tls-cert", "tls-key"];

/// Lays out the help of the program and of each subcommand. Whatever is hidden from the help still parses.
pub fn arrange(mut program: Command, is_brief: bool) -> Command {
    for (name, common) in COMMON_FLAGS {
        program = program.mut_subcommand(name, |command| {
            let command = command.help_template(TEMPLATE);
            if is_brief { with_only_flags(command, common) } else { command }
        });
    }
    for name in COMMANDS_WITHOUT_TLS {
        let hide_tls =
            |flag: Arg| if flag.get_long().is_some_and(|it| TLS_FLAGS.contains(&it)) { flag.hide(true) } else { flag };
        program = program.mut_subcommand(name, |command| command.mut_args(hide_tls));
    }
    let program = program.help_template(TEMPLATE);
    if is_brief { with_only_common_commands(program) } else { program }
}

fn with_only_flags(command: Command, common: &[&str]) -> Command {
    let shorten = |flag: Arg| match flag.get_long() {
        Some(long) if !common.contains(&long) => flag.hide(true),
        Some(_) => flag.hide_env(true).help_heading(None),
        None => flag,
    };
    let pointer = format!("`pleat {} --help` lists all flags.", command.get_name());
    command.mut_args(shorten).disable_help_subcommand(true).after_help(pointer)
}

fn with_only_common_commands(program: Command) -> Command {
    let hide_uncommon = |command: Command| {
        let is_common = COMMON_COMMANDS.contains(&command.get_name());
        command.hide(!is_common)
    };
    program
        .mut_subcommands(hide_uncommon)
        .disable_help_subcommand(true)
        .after_help("`pleat --help` lists all commands.")
}
