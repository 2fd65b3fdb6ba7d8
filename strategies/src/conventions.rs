//! The patterns by which pleat recognises the user's words, rules, plans and harness notes in a history. All built-in
//! patterns are in [`TABLE`].

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::pattern::compile;

/// A kind of pattern. A pattern can select part of a text with the group `text`, and name a note's kind with the group
/// `kind`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Convention {
    /// Tools whose result is what the user said.
    AnswerTools,
    /// The user's words in any result.
    AnswerPatterns,
    /// The first line of a result that says that the user stopped the call.
    RefusalPatterns,
    /// The start of a result that says that the call failed.
    FailurePatterns,
    /// The start of a result that says that a call other than a shell command succeeded.
    SuccessPatterns,
    /// The start of a result that says that the work is still running.
    RunningPatterns,
    /// Tools whose result is a subagent's report.
    AgentTools,
    /// Tools that add one task to a list, or change one.
    TaskTools,
    /// Tools that load a skill or rules.
    RuleTools,
    /// Files that hold a skill or rules.
    RuleFiles,
    /// A skill or rules, in a result or in a turn that the harness wrote.
    RulePatterns,
    /// Tools whose newest call is the plan or the task list.
    PlanTools,
    /// A harness's reminders.
    NotePatterns,
    /// Output that arrives as a turn of its own.
    OutputPatterns,
    /// Tools that change nothing.
    ReadTools,
    /// Shell commands that change nothing.
    ReadCommands,
    /// The start of a result that refers to an earlier result instead of repeating a file's text.
    UnchangedPatterns,
}

use Convention::*;

/// How far into a result pleat looks for a notice that a file is unchanged or that work is still running.
const WITHIN_BYTES: usize = 400;

/// Each convention with its key in the config and its built-in patterns.
const TABLE: [(Convention, &str, &[&str]); 17] = [
    (
        AnswerTools,
        "answer_tools",
        &[
            r"ask(_?(user|human|followup|clarifying))?(_?questions?)?|questions?|clarify|request_user_input",
            r"(get_)?(human|user)_(input|feedback)",
            r"exit_?plan_?mode|plan_exit|plan_mode_respond",
        ],
    ),
    (
        AnswerPatterns,
        "answer_patterns",
        &[
            r"(?i)\A\s*(the )?user (has )?(answered|approved|accepted|responded|replied|selected|chose|said|says|wrote)\b",
            // Claude Code and OpenCode pass on what the user types while a tool runs.
            r"(?ms)^(?<text><system-reminder>\s*The user sent (a|the following) .*?</system-reminder>)",
            // Cline and its forks wrap the user's words in these tags.
            r"(?ms)^(?<text><(feedback|user_message|answer)>.*?</(feedback|user_message|answer)>)",
            r#"\A\{"status":\s*"(denied|approved)",.*"feedback""#,
        ],
    ),
    (
        RefusalPatterns,
        "refusal_patterns",
        &[
            // The words must not follow a bracket, which would make them data, such as an order's status or a commit's
            // subject.
            r#"(?ix) \A (\{\s*"(error|output|message)":\s*" | \[ (\w+\])? )? [^{}\[\]\n]{0,100} \b(
                user\ (has\ |chose\ to\ |explicitly\ )?
                    (den(y|ied)|reject(ed)?|decline[ds]?|refused|dismissed|cancell?ed|aborted|skip(ped)?
                    | (does|did)(\ not|n't)\ (want|allow|approve))
                | (denied|rejected|declined|refused|cancell?ed|aborted|interrupted|blocked)\ by\ (the\ )?(user|operator|human)
            )\b"#,
            r"\A(<tool_use_error>)?Permission (to use|for this) .*(has been|was) denied",
            r#"\A(\{"error":\s*")?\[Operation Cancelled\]|\A\{"status":\s*"denied""#,
        ],
    ),
    (
        FailurePatterns,
        "failure_patterns",
        &[
            r#"(?i)\A(<tool_use_error>|\{\s*"error":\s*["{]|(\w+ ){0,2}(error|failed|fatal)(:|\s*(\n|\z))|(error|failed) )"#,
            r"\A(Please always provide EXACTLY ONE action|Your proposed edit has introduced|The tool execution failed)",
            r"\A(Could not find|Found \d+ (matches|occurrences) of|oldString not found|Command timed out)\b",
            r#"\A\{\s*"((success|ok)":\s*false|status":\s*"(error|failed)")|\AHTTP(/\S+)? [45]\d\d\b"#,
        ],
    ),
    (
        SuccessPatterns,
        "success_patterns",
        &[
            r"\A(The file \S.* has been (updated|edited)|File (created|written|edited) successfully|Successfully |Success\b)",
            r"\A(Edit applied successfully|Wrote file successfully|The content was successfully saved|Applied edit to )",
            r#"\A\{\s*"((success|ok)":\s*true|status":\s*"(success|ok)")|\AHTTP(/\S+)? 20[014]\b"#,
        ],
    ),
    (
        RunningPatterns,
        "running_patterns",
        &[
            r"(?im)^(process|command|script|shell|task|job)\b.{0,60}\b(running (with|in)|(moved to|started in|sent to) (the )?background|backgrounded)",
            r#"(?i)\A(async agent launched|background (task|command|shell|job) (started|launched))|<status>running<|\A\{.{0,100}"status":\s*"running""#,
        ],
    ),
    (
        AgentTools,
        "agent_tools",
        &[
            r"task|(sub_?)?agents?|(run|call|invoke|dispatch|wait|use)_(sub_?)?agents?|task_?output|new_task|delegate\w*|codebase_investigator",
        ],
    ),
    (TaskTools, "task_tools", &[r"task_?(create|update)"]),
    (
        RuleTools,
        "rule_tools",
        &[r"((activate|load|use|read|get|view)_?)?skill(_view)?|fetch_(instructions|rules)|microagent"],
    ),
    (
        RuleFiles,
        "rule_files",
        &[
            r"(?i)\b(SKILL|AGENTS?|CLAUDE|GEMINI|QWEN|CONVENTIONS|copilot-instructions)(\.local|\.override)?\.md\b",
            r"\.(cursor|cline|windsurf|roo)rules\b|\.(claude|cursor|roo|windsurf)/rules/[^\s*]|\.instructions\.md\b",
            r"\bskills/[^\s*]+\.md\b",
        ],
    ),
    (
        RulePatterns,
        "rule_patterns",
        &[
            r"\A\s*(Base directory for this skill:|# AGENTS\.md instructions|<(skill|skill_content|activated_skill|user_instructions)\b)",
            r"(?ms)^(?<text><system-reminder>\s*(Contents of|Instructions from:) .*?</system-reminder>)",
            r"\AContents of \S+\.md\b",
            // Claude Code gives the text of a file that the user has named with `@`.
            r"\A(<system-reminder>\s*)?(Called|Result of calling) the Read tool\b",
        ],
    ),
    (
        PlanTools,
        "plan_tools",
        &[r"todo_?write|write_?todos|(update|manage)_(plan|todos?(_list)?)|task_tracker|todo|exit_?plan_?mode"],
    ),
    (
        NotePatterns,
        "note_patterns",
        &[
            r"(?ms)^(?<text><system[-_]reminder>.*?</system[-_]reminder>)",
            r"(?ms)^(?<text><(?<kind>environment_details|environment_context|current_time_reminder)>.*?</(environment_details|environment_context|current_time_reminder)>)",
            r"\A(\[SYSTEM\] |\[ERROR\] You did not use a tool|Tool loaded\.\s*\z)",
        ],
    ),
    (
        OutputPatterns,
        "output_patterns",
        &[r"\A\s*(<system-reminder>\s*)?(\[SYSTEM NOTIFICATION|<(task-notification|subagent_notification)>)"],
    ),
    (
        ReadTools,
        "read_tools",
        &[
            r"(web|file|code|codebase|tool|semantic|google_web|grep)?_?(search|fetch)([_-]\w+)?|\w+_search(_call)?",
            r"(read|view|get|list|find|show|describe|lookup|retrieve|inspect)([_-]?[\w-]+)?",
            r"grep|glob|ls|cat|think|calculate|lsp|todo_?read|task_?(list|get|output)|bash_?output|notebook_?read",
            r"attempt_completion|(pleat[_-])?recall",
        ],
    ),
    (
        ReadCommands,
        "read_commands",
        &[
            r"\A(cat|head|tail|less|nl|ls|tree|pwd|cd|echo|printf|e?grep|rg|ag|wc|sort|uniq|cut|tr|awk|sed|jq|diff|cmp|find|fd)(\s|\z)",
            r"\A(stat|file|du|df|which|type|whoami|id|uname|date|printenv|ps|basename|dirname|realpath|readlink)(\s|\z)",
            r"\A(test|\[|true|false|:|sleep|od|xxd|hexdump|strings|md5sum|sha\d+sum|column|done|fi|Get-\w+|Select-\w+)(\s|\z)",
            r"\Agit( -C \S+| --no-pager)* (status|log|diff|show|blame|grep|ls-\w+|rev-\w+|merge-base|describe|stash list)(\s|\z)",
            r"\Agit( -C \S+)? (branch|remote|tag|reflog)( -[avr]+| --show-current| --list)*( 2>\S+)?\z",
            r"\A(gh \w+ (view|list|diff|status|checks)|(pip3?|conda|npm) (list|show|ls|view)|xargs (grep|wc|cat|ls))(\s|\z)",
            r"\A\S+ (--version|--help)\z",
            // These are SWE-agent's own commands.
            r"\A(open|goto|scroll_up|scroll_down|search_dir|search_file|find_file)(\s|\z)",
        ],
    ),
    (
        UnchangedPatterns,
        "unchanged_patterns",
        &[r"(?i)\A.*\b(unchanged|not changed) since (the |your |it was )?(last|previous) read\b"],
    ),
];

static BUILT_IN: LazyLock<Vec<Vec<Regex>>> = LazyLock::new(|| {
    let row = |&(convention, _, sources): &(Convention, &str, &[&str])| {
        sources.iter().map(|source| compile(&convention.in_full(source))).collect()
    };
    TABLE.iter().map(row).collect()
});

/// The patterns by which harnesses mark the user's words, rules, plans and notes: the built-in ones and any that the
/// user added.
#[derive(Debug, Clone, Default)]
pub struct Conventions {
    added: Vec<(Convention, Regex)>,
}

/// The reason why [`Conventions::add`] rejected a pattern.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct InvalidConvention(String);

/// The part of a text that a pattern selects.
pub(crate) struct Stretch<'t> {
    pub bytes: Range<usize>,
    pub kind: Option<&'t str>,
}

impl Convention {
    /// Expands a pattern for matching. A tool pattern must match the whole name, in any letter case, with or without
    /// its server's prefix.
    fn in_full(self, source: &str) -> String {
        match self {
            AnswerTools | AgentTools | TaskTools | RuleTools | PlanTools | ReadTools => {
                format!(r"(?i)(?:\A|__|\.)(?:{source})\z")
            }
            _ => source.to_owned(),
        }
    }
}

impl Conventions {
    /// Adds a regular expression under one of the keys in `docs/configuration.md`, such as `answer_tools`.
    pub fn add(&mut self, key: &str, source: &str) -> Result<(), InvalidConvention> {
        let Some(&(convention, ..)) = TABLE.iter().find(|(_, name, _)| *name == key) else {
            let keys = TABLE.map(|(_, name, _)| name).join(", ");
            return Err(InvalidConvention(format!("there is no convention `{key}`; use one of {keys}")));
        };
        let invalid = |fix: &str| InvalidConvention(format!("invalid value '{source}' for `{key}`: {fix}"));
        let compiled = Regex::new(source).and_then(|_| Regex::new(&convention.in_full(source)));
        let regex = compiled.map_err(|error| {
            let cause = error.to_string();
            let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
            invalid(&format!("{cause}; use a regular expression, with a backslash before any of ()[]*+?"))
        })?;
        if source.trim().is_empty() || (convention.in_full(source) == source && regex.is_match("")) {
            return Err(invalid("it would match everything; name some of the text"));
        }
        self.added.push((convention, regex));
        Ok(())
    }

    /// Whether a result only tells the model that it already has this file's text.
    pub fn says_unchanged(&self, result: &str) -> bool {
        self.matches(UnchangedPatterns, &result[..result.floor_char_boundary(WITHIN_BYTES)])
    }

    pub(crate) fn says_running(&self, result: &str) -> bool {
        self.matches(RunningPatterns, &result[..result.floor_char_boundary(WITHIN_BYTES)])
    }

    pub(crate) fn matches(&self, convention: Convention, text: &str) -> bool {
        self.patterns(convention).any(|pattern| pattern.is_match(text))
    }

    /// The parts of `text` that the convention's patterns select, in order and without overlaps.
    pub(crate) fn find<'t>(&self, convention: Convention, text: &'t str) -> Vec<Stretch<'t>> {
        let mut all = Vec::new();
        // Few texts match, and testing for a match is cheaper than capturing groups.
        let matching = self.patterns(convention).filter(|pattern| pattern.is_match(text));
        for groups in matching.flat_map(|pattern| pattern.captures_iter(text)) {
            let bytes = groups.name("text").map_or(0..text.len(), |group| group.range());
            let is_whole = bytes.len() == text.len();
            all.push(Stretch { bytes, kind: groups.name("kind").map(|group| group.as_str()) });
            if is_whole {
                break;
            }
        }
        all.sort_by_key(|found| (found.bytes.start, std::cmp::Reverse(found.bytes.end)));
        all.dedup_by(|later, earlier| later.bytes.start < earlier.bytes.end);
        all
    }

    fn patterns(&self, convention: Convention) -> impl Iterator<Item = &Regex> {
        let added = self.added.iter().filter(move |(own, _)| *own == convention);
        BUILT_IN[convention as usize].iter().chain(added.map(|(_, regex)| regex))
    }
}

impl Default for &Conventions {
    fn default() -> Self {
        static NOTHING_ADDED: Conventions = Conventions { added: Vec::new() };
        &NOTHING_ADDED
    }
}

#[cfg(test)]
#[test]
fn the_table_is_in_the_order_of_its_conventions() {
    assert!(TABLE.iter().enumerate().all(|(row, (convention, ..))| *convention as usize == row));
}
