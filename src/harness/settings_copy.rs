//! A temporary copy of a harness's JSON settings that points at pleat. Changes that the harness saves to the copy are
//! merged into the original, except for pleat's URL.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::scratch_file::ScratchFile;
use crate::files::{read_text, write_whole};

const NOTE_VERSION: u32 = 1;

pub struct SettingsCopy {
    file: ScratchFile,
    note: Note,
}

/// The state needed to merge the copy's changes into the original. It is saved beside the copy, in case the run is
/// killed.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    original: PathBuf,
    redirect: Redirect,
    /// The copy's contents at the last merge, with the user's own URL restored.
    carried: Value,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Redirect {
    pub pleat_url: String,
    /// The user's own base URL, if they have set one.
    pub own_url: Option<String>,
}

impl SettingsCopy {
    /// Writes the copy beside the original, because both hold a key.
    pub(super) fn write(original: &Path, settings: &Value, redirect: Redirect) -> anyhow::Result<Self> {
        let file = ScratchFile::write(&original.with_file_name(""), ".json", &settings.to_string())?;
        // The original may be a symbolic link, which must remain a link.
        let original = original.canonicalize()?;
        let carried = redirect.undone_in(settings.clone());
        let mut copy = Self { file, note: Note { version: NOTE_VERSION, original, redirect, carried } };
        copy.write_note().map(|()| copy)
    }

    /// Merges and deletes the copies that killed runs left beside `original`. Returns an error for each copy that could
    /// not be merged.
    pub(super) fn finish_leftovers(original: &Path) -> Vec<anyhow::Error> {
        let resume = |mut file: ScratchFile| {
            let note: Note = serde_json::from_slice(&file.read_note().ok()?).ok()?;
            (note.version == NOTE_VERSION && file.path().exists()).then_some(Self { file, note })
        };
        let leftovers = ScratchFile::leftovers(&original.with_file_name(""));
        leftovers.into_iter().filter_map(resume).filter_map(|copy| copy.finish().err()).collect()
    }

    pub(super) fn path(&self) -> &Path {
        self.file.path()
    }

    /// Merges the copy's changes into the original. If both files changed the same value, the file that was saved later
    /// wins.
    pub fn copy_changes_back(&mut self) -> anyhow::Result<()> {
        let saved = self.note.redirect.undone_in(read_object(self.file.path())?);
        if saved == self.note.carried {
            return Ok(());
        }
        let saved_at = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let copy_is_newer = saved_at(self.file.path()) >= saved_at(&self.note.original);
        let original = read_object(&self.note.original)?;
        let merged = merge(Some(&self.note.carried), Some(&saved), Some(&original), copy_is_newer);
        if let Some(merged) = merged.filter(|merged| *merged != original) {
            write_whole(&self.note.original, format!("{merged:#}\n").as_bytes())?;
        }
        self.note.carried = saved;
        self.write_note()
    }

    /// Merges the last changes and deletes the copy. If the merge fails, the copy is kept for the next run.
    pub fn finish(mut self) -> anyhow::Result<()> {
        let Err(error) = self.copy_changes_back() else { return Ok(()) };
        let context = format!(
            "the settings that were saved during a run are still in {}, and not in {}",
            self.file.path().display(),
            self.note.original.display()
        );
        self.file.leave();
        Err(error.context(context))
    }

    fn write_note(&mut self) -> anyhow::Result<()> {
        Ok(self.file.write_note(&serde_json::to_vec(&self.note)?)?)
    }
}

impl Redirect {
    fn undone_in(&self, settings: Value) -> Value {
        let Value::Object(fields) = settings else { return settings };
        let undo = |(name, value): (String, Value)| match value.as_str() {
            Some(url) if url.trim_end_matches('/') == self.pleat_url => Some((name, self.own_url.clone()?.into())),
            _ => Some((name, self.undone_in(value))),
        };
        fields.into_iter().filter_map(undo).collect()
    }
}

fn read_object(path: &Path) -> anyhow::Result<Value> {
    let object: Map<String, Value> =
        json5::from_str(&read_text(path)?).ok().with_context(|| format!("{} is not a JSON object", path.display()))?;
    Ok(object.into())
}

/// A three-way merge, which applies the changes from `before` to `saved` to `original`. `None` stands for an absent
/// field.
fn merge(before: Option<&Value>, saved: Option<&Value>, original: Option<&Value>, saved_wins: bool) -> Option<Value> {
    match (saved, original) {
        _ if saved == before => original.cloned(),
        (Some(Value::Object(saved)), Some(Value::Object(original))) => {
            let names = original.keys().chain(saved.keys().filter(|name| !original.contains_key(*name)));
            let field = |name: &String| {
                let before = before.and_then(|before| before.get(name));
                Some((name.clone(), merge(before, saved.get(name), original.get(name), saved_wins)?))
            };
            Some(names.filter_map(field).collect())
        }
        _ if saved_wins || original == before => saved.cloned(),
        _ => original.cloned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_sides_keep_their_changes_and_the_later_one_decides_a_conflict() {
        let before = json!({"one": {"key": 1, "model": 1, "gone": 1, "both": 1}});
        let saved = json!({"one": {"key": 2, "model": 1, "both": 2}, "two": {"model": 2}, "new": {}});
        let original = json!({"one": {"key": 1, "model": 3, "gone": 1, "both": 3}, "two": {"key": 3}});
        for (saved_wins, both) in [(true, 2), (false, 3)] {
            let expected = json!({
                "one": {"key": 2, "model": 3, "both": both},
                "two": {"key": 3, "model": 2},
                "new": {},
            });
            assert_eq!(merge(Some(&before), Some(&saved), Some(&original), saved_wins), Some(expected));
        }
    }
}
