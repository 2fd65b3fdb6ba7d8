//! Reads one request from a file, for `pleat count` and `pleat compact`.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use pleat_strategies::Tokens;

use super::table::plain;
use crate::lab::{LastRequest, sources};
use pleat_wire::Api;
use pleat_wire::prompt::{Memo, Prompt, Scan, Unreadable};

const TORN_LINES_SHOWN: usize = 5;

pub struct RequestFile {
    pub scan: Scan,
    /// The size of the system prompt and the tools, if a transcript leaves them out.
    pub unrecorded: Tokens,
    /// The prompt's billed size, if a transcript records its usage.
    pub billed: Option<Tokens>,
}

/// Reads the request in a file. For a transcript or a log, that is its last request.
pub fn read(path: &Path, api: Option<Api>, memo: &Memo) -> anyhow::Result<RequestFile> {
    let file = crate::files::read_lossy(path)?;
    anyhow::ensure!(
        !file.text.trim().is_empty(),
        "{} is empty",
        if path == Path::new("-") { "standard input".into() } else { path.to_string_lossy() }
    );
    let encoding = file.check();
    let text = file.text.clone();
    let (request, is_detected) = match sources::parse(file) {
        Ok(saved) => {
            warn_of_torn_lines(&path.display().to_string(), &saved.torn_lines);
            let last = LastRequest::of(&saved.transcripts);
            (last.with_context(|| format!("{} holds no request that a model has answered", path.display()))?, true)
        }
        // The format was not recognised. Parsing the file as a plain request gives the most useful error.
        Err(_) => {
            encoding.with_context(|| format!("cannot read {}", path.display()))?;
            (LastRequest { api: Api::Chat, body: text.into(), unrecorded: 0, billed: None }, false)
        }
    };
    let scan = memo.scan(api.unwrap_or(request.api), request.body).map_err(|error| {
        let is_unknown = !is_detected && api.is_none() && error.is_about_fields();
        let alternative = if is_unknown { ", or `input` for Responses, or a harness's transcript" } else { "" };
        let fault =
            if matches!(error, Unreadable::NotJson(_)) { "is not a valid JSON request" } else { "is not a request" };
        anyhow!("{} {fault}: {error}{alternative}", path.display())
    })?;
    Ok(RequestFile { scan, unrecorded: request.unrecorded, billed: request.billed })
}

pub fn check_roles(path: &Path, request: &Prompt) -> anyhow::Result<()> {
    let lacks_role = |entry| !request.api.has_role(request.json(entry));
    if let Some(index) = request.entries().iter().position(lacks_role) {
        bail!(
            "{} is not a request: expected a `role` of system, user, assistant or tool in messages[{index}]",
            path.display()
        );
    }
    Ok(())
}

pub fn warn_of_torn_lines(path: &str, lines: &[usize]) {
    let shown: Vec<String> = lines.iter().take(TORN_LINES_SHOWN).map(usize::to_string).collect();
    let which = match lines.len() {
        0 => return,
        1 => format!("line {}", shown.join("")),
        all if all > shown.len() => format!("lines {} and {} more", shown.join(", "), all - shown.len()),
        _ => format!("lines {}", shown.join(", ")),
    };
    eprintln!("note: skipped {which} of {}: not complete JSON", plain(path));
}
