//! Finds what defines the task besides the user's words: the files that they mention, their attachments, subagents'
//! reports and the jobs that are still running. Each list of claims is newest first.

use rustc_hash::{FxHashMap, FxHashSet};

use super::authors::RemarkRole;
use super::claims::{Claim, whole};
use super::files::file_name;
use super::{Outline, Rank};
use crate::actions::{Action, CallOutcome, Effect, is_flagged};
use crate::conventions::Convention;
use crate::excerpt::head_and_tail;
use crate::lines::quotable_lines;
use crate::pattern::pattern;
use crate::{At, Kind, Part, Role, Tokens};

/// A message that names more documents than this is a log, a review or a plan, and is not an instruction to use each.
const MAX_DOCUMENTS: usize = 6;
const MAX_OTHER_FILES: usize = 3;
/// A result smaller than this counts neither as a copy of a file nor as a report.
const MIN_TEXT: Tokens = 60;
const MAX_JOBS: usize = 8;
const HANDLE_TOKENS: Tokens = 160;

impl<'a> Outline<'a> {
    /// The newest copy of each file that the user has pointed to, however it was read. A file that was read in pieces
    /// has a claim for each.
    ///
    /// No keyword shows in every language that a file is meant to be followed, so this takes any document or URL that
    /// the user names. Among the files that the agent does not change, it also takes any schema or data file, and code
    /// that the first or latest message names.
    pub(super) fn named_files(&self) -> Vec<Claim> {
        let names = self.names_of_files();
        let mut newer_lines: FxHashSet<&str> = FxHashSet::default();
        let mut newer_sizes: FxHashMap<(Vec<&str>, &str), usize> = FxHashMap::default();
        let copies = self.actions.iter().rev().filter(|action| names.iter().any(|name| shows(action, name)));
        let claim = |action: &Action<'a>| {
            let lines: Vec<&str> = action.results.iter().flat_map(|(_, part)| quotable_lines(&part.text)).collect();
            let is_repeated = !lines.is_empty() && lines.iter().all(|line| newer_lines.contains(line));
            // A later result of the same call is the newer copy, unless it is much shorter and only says "unchanged".
            let call = (action.call.arguments.iter().map(|(_, it)| it.text).collect(), action.call.settings);
            let size: usize = action.results.iter().map(|(_, part)| part.text.len()).sum();
            let newer = newer_sizes.entry(call).or_default();
            let is_replaced = size <= 2 * *newer;
            *newer = size.max(*newer);
            (!is_repeated && !is_replaced).then(|| {
                newer_lines.extend(lines);
                Claim::of_step(Rank::Standing, action.step, whole(&action.results))
            })
        };
        copies.filter_map(claim).collect()
    }

    /// The attachments of the last message of the user that had any.
    pub(crate) fn newest_attachments(&self) -> Vec<(At, &'a Part)> {
        let items = &self.conversation.items;
        let attached = |item: usize| {
            let parts = self.conversation.parts(item..item + 1);
            parts.filter(|(_, part)| part.kind == Kind::Attachment && part.call.is_none()).collect::<Vec<_>>()
        };
        let of_user = (0..items.len()).rev().filter(|&item| items[item].role == Role::User && !self.is_output[item]);
        of_user.map(attached).find(|parts| !parts.is_empty()).unwrap_or_default()
    }

    /// The reports of subagents, in results or in notices. They cannot be read again from any file.
    pub(super) fn reports(&self, rank: Rank) -> Vec<Claim> {
        let conventions = self.conversation.conventions;
        let is_report = |action: &&Action<'_>| {
            let is_unfinished = || action.results.iter().any(|(_, it)| conventions.says_running(&it.text));
            action.uses(Convention::AgentTools, conventions) && has_text(action) && !is_unfinished()
        };
        let in_results =
            self.actions.iter().filter(is_report).map(|it| Claim::of_step(rank, it.step, whole(&it.results)));
        let is_notice = |(at, part): &(At, &Part)| {
            self.conversation.items[at.item].role != Role::Assistant
                && part.kind == Kind::Text
                && part.tokens >= 3 * MIN_TEXT
                && conventions.matches(Convention::OutputPatterns, &part.text)
        };
        let notices = self.conversation.parts(0..self.conversation.items.len()).filter(is_notice);
        let in_notices =
            notices.map(|notice| Claim { rank, stretches: whole(&[notice]), step: None, is_repeated: false });
        let mut claims: Vec<Claim> = in_results.chain(in_notices).collect();
        claims.sort_by_key(|claim| std::cmp::Reverse(claim.stretches.first().map(|(at, _)| *at)));
        claims
    }

    /// The calls whose work is still running, with the start and end of each result, where the job's handle is.
    pub(super) fn running_jobs(&self) -> Vec<Claim> {
        let ends = |&(at, part): &(At, &Part)| {
            head_and_tail(part, 0..part.text.len(), HANDLE_TOKENS).into_iter().map(move |bytes| (at, bytes))
        };
        let running = self.actions.iter().rev().filter(|action| action.outcome == CallOutcome::Running);
        let claim = |action: &Action<'_>| {
            Claim::of_step(Rank::Standing, action.step, action.results.iter().take(1).flat_map(ends).collect())
        };
        running.take(MAX_JOBS).map(claim).collect()
    }

    /// The file names and URLs that the user has pointed to.
    fn names_of_files(&self) -> FxHashSet<&'a str> {
        let written = self.actions.iter().filter(|action| action.effect == Effect::Writes).flat_map(|it| &it.subjects);
        let written: FxHashSet<&str> = written.map(|path| file_name(path.text)).collect();
        let typed: Vec<_> = self.remarks.iter().filter(|remark| remark.content == RemarkRole::Typed).collect();
        let messages: Vec<_> = typed.chunk_by(|a, b| a.at.item == b.at.item).collect();
        let mut names = FxHashSet::default();
        for (number, message) in messages.iter().enumerate() {
            let texts = message
                .iter()
                .filter_map(|remark| Some(&self.conversation.part(remark.at)?.text[remark.bytes.clone()]));
            let mentions = texts.flat_map(mentions).collect::<FxHashSet<&str>>();
            let (documents, mut others): (Vec<&str>, Vec<&str>) = mentions.into_iter().partition(is_document);
            names.extend(documents.iter().filter(|_| documents.len() <= MAX_DOCUMENTS));
            let is_first_or_latest = number == 0 || number + 1 == messages.len();
            let is_data = |name: &str| pattern!(r"(?i)\.(ya?ml|json|proto|graphql|xsd|sql|csv|html?)\z").is_match(name);
            others.retain(|name| !written.contains(name) && (is_first_or_latest || is_data(name)));
            names.extend(others.iter().filter(|_| others.len() <= MAX_OTHER_FILES));
        }
        names
    }
}

/// The URLs and file names in a text. A name may be in any script.
fn mentions(text: &str) -> impl Iterator<Item = &str> {
    let mention = pattern!(
        r#"https?://[!#-'*-;=?-Z^-~]+[\w/]|[^\s"'`<>()\[\]{}@,;:/\\*]+\.[[:alpha:]][[:alnum:]]{1,7}\b|/[A-Z]{5,}(\s|[.,]?\z|[.,]\s)"#
    );
    mention
        .find_iter(text)
        .map(|found| found.as_str().trim_start_matches('/').trim_end_matches(['.', ',', ' ', '\n']))
        .filter(|name| name.len() > "e.g.".len())
}

fn is_document(name: &&str) -> bool {
    pattern!(r"\A[A-Z]+\z|(?i)\Ahttps?://|\.(mdx?|markdown|txt|rst|adoc|org|tex|pdf|docx?|odt|feature)\z")
        .is_match(name)
}

fn has_text(action: &Action<'_>) -> bool {
    !is_flagged(&action.results) && action.results.iter().map(|(_, part)| part.tokens).sum::<Tokens>() >= MIN_TEXT
}

/// Whether the result is the text of a file that the user called `name`. In a script without spaces, `name` can include
/// the words before the real file name.
fn shows(action: &Action<'_>, name: &str) -> bool {
    let is_meant = |own: &str| {
        name.to_lowercase()
            .strip_suffix(&own.to_lowercase())
            .is_some_and(|before| !before.ends_with(|it: char| it.is_ascii()))
    };
    let searches = |text: &str| {
        pattern!(r"(?i)\A(git (add|commit|diff|log|status|check|mv|rm)|e?grep\b|rg\b|ls\b|wc\b|find\b|diff\b)|grep|glob|search").is_match(text)
    };
    // Any other tool or program that is given the name may be converting or fetching the file.
    let is_given = || {
        let short = action.call.arguments.iter().filter(|(_, value)| value.text.len() < 400 && !searches(value.text));
        matches!(action.effect, Effect::Reads | Effect::Runs)
            && (action.effect == Effect::Reads || is_document(&name))
            && !action.call.tools().any(searches)
            && short.flat_map(|(_, value)| mentions(value.text)).any(is_meant)
    };
    let is_in_glob = || {
        let globs =
            action.call.commands().filter_map(|it| pattern!(r"\bcat\s[^;|&>\n]*\*(?<end>\.\w+)").captures(it.text));
        is_document(&name) && globs.into_iter().any(|glob| name.ends_with(&glob["end"]))
    };
    has_text(action) && (action.shown.iter().any(|path| is_meant(file_name(path.text))) || is_given() || is_in_glob())
}
