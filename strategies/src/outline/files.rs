//! Tracks the files that the agent works on, and which results show their current contents.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Outline;
use crate::actions::{Action, Effect};
use crate::lines::quotable_lines;

/// A view of a file is stale once later views have repeated this share of its lines.
const REPEATED_PERCENT: usize = 70;

/// The steps in which a file was shown, and those in which it was changed.
#[derive(Default)]
pub(crate) struct FileUse<'a> {
    /// The longest spelling of its path.
    pub path: &'a str,
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
}

pub(crate) struct Files<'a> {
    pub all: Vec<FileUse<'a>>,
    /// For each action, the files that it shows or changes.
    pub of_action: Vec<Vec<usize>>,
    /// For each action, whether it shows a file of which there is a newer view.
    pub is_stale: Vec<bool>,
}

impl<'a> Files<'a> {
    pub fn of(outline: &Outline<'a>) -> Self {
        let mut all: Vec<FileUse<'a>> = Vec::new();
        let mut by_name: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        let mut note = |action: &Action<'a>, path: &'a str| {
            let path = path.trim_start_matches("./");
            let namesakes = by_name.entry(file_name(path)).or_default();
            let known = namesakes.iter().rev().copied().find(|&file| is_same_path(all[file].path, path));
            let file = known.unwrap_or_else(|| {
                all.push(FileUse::default());
                *namesakes.push_mut(all.len() - 1)
            });
            let usage = &mut all[file];
            usage.path = if path.len() > usage.path.len() { path } else { usage.path };
            if action.effect == Effect::Writes { &mut usage.writes } else { &mut usage.reads }.push(action.step);
            file
        };
        let files_of = |action: &Action<'a>| {
            let paths = if action.effect == Effect::Writes { &action.subjects } else { &action.shown };
            paths.iter().map(|path| note(action, path.text)).collect()
        };
        let of_action: Vec<Vec<usize>> = outline.actions.iter().map(files_of).collect();

        let mut later_lines: FxHashSet<(usize, &str)> = FxHashSet::default();
        let mut is_stale = vec![false; of_action.len()];
        let views = outline.actions.iter().zip(&of_action).zip(&mut is_stale).rev();
        for ((action, files), is_stale) in views.filter(|((action, _), _)| action.effect != Effect::Writes) {
            let reread: Vec<usize> = files.iter().copied().filter(|&file| all[file].reads.len() > 1).take(4).collect();
            if reread.is_empty() {
                continue;
            }
            let lines: Vec<&str> = action.results.iter().flat_map(|(_, part)| quotable_lines(&part.text)).collect();
            let repeated = lines.iter().filter(|line| reread.iter().any(|&file| later_lines.contains(&(file, line))));
            *is_stale = !lines.is_empty() && repeated.count() * 100 >= lines.len() * REPEATED_PERCENT;
            later_lines.extend(reread.iter().flat_map(|&file| lines.iter().map(move |&line| (file, line))));
        }
        Self { all, of_action, is_stale }
    }
}

impl FileUse<'_> {
    pub fn name(&self) -> &str {
        file_name(self.path)
    }
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Whether two paths name the same file, allowing for one being absolute and the other relative.
fn is_same_path(one: &str, other: &str) -> bool {
    let ends_with = |long: &str, short: &str| {
        long.strip_suffix(short).is_some_and(|rest| rest.is_empty() || rest.ends_with(['/', '\\']))
    };
    ends_with(one, other) || ends_with(other, one)
}
