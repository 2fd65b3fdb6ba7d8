//! `--help` lists every flag. `-h` shows the examples and the flags that most people need, on one screen.

use clap::{Arg, Command};

/// The examples stand before the flags.
const TEMPLATE: &str = "{about-with-newline}\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";

/// For each subcommand that has more flags than fit a screen, those that `-h` shows.
const COMMON_FLAGS: [(&str, &[&str]); 7] = [
    ("run", &["upstream", "trigger", "keep-warm", "session-usd"]),
    ("enable", &["no-service", "status-line", "trigger", "upstream"]),
    ("serve", &["upstream", "listen", "trigger", "window", "config"]),
    ("check", &["config"]),
    ("compare", &["strategy", "window", "json", "html"]),
    ("outcomes", &["by", "against", "json", "html"]),
    ("report", &["by", "during", "json", "csv"]),
];

/// Lays out the help of each subcommand. Flags that are hidden from it still parse.
pub fn arrange(mut program: Command, is_brief: bool) -> Command {
    for (name, common) in COMMON_FLAGS {
        program = program.mut_subcommand(name, |command| {
            let command = command.help_template(TEMPLATE);
            if is_brief { brief(command, common) } else { command }
        });
    }
    program
}

fn brief(command: Command, common: &[&str]) -> Command {
    let shorten = |flag: Arg| match flag.get_long() {
        Some(long) if !common.contains(&long) => flag.hide(true),
        Some(_) => flag.hide_env(true).help_heading(None),
        None => flag,
    };
    let pointer = format!("`pleat {} --help` lists all flags.", command.get_name());
    command.mut_args(shorten).after_help(pointer)
}
