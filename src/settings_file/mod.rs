//! Edits another program's settings file and undoes the edits later, preserving the file's comments and layout.

mod json;
mod lines;
mod toml;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use lines::expanded;

const BYTE_ORDER_MARK: &str = "\u{feff}";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The path of the setting. Within a list of JSON objects, a key is an index.
    pub keys: Vec<String>,
    pub value: Value,
    /// Whether the setting is a list to which the value is added.
    pub is_member: bool,
}

/// An edit that has been applied, with the information needed to undo it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MadeAssignment {
    pub edit: Assignment,
    /// How many of the keys existed before the edit. If all did, `before` is the old value.
    existing_keys: usize,
    before: Value,
}

/// All of pleat's changes to one file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ChangedFile {
    pub path: PathBuf,
    pub changes: Vec<MadeAssignment>,
    /// The outermost path that pleat had to create, which is the file itself or one of its folders.
    created: Option<PathBuf>,
    /// The hash of the text that pleat wrote.
    written: String,
    /// The original text, kept only if undoing the changes would not restore it byte for byte. It can hold an API key.
    original: Option<String>,
}

/// A file's settings, in a form that keeps its comments and layout.
trait Document: ToString {
    fn to_value(&self) -> Value;
    /// Sets a value. This and `remove` return `None` if a key on the path is not a table.
    fn set(&mut self, keys: &[String], value: &Value) -> Option<()>;
    fn remove(&mut self, keys: &[String]) -> Option<()>;
}

impl Assignment {
    pub fn new(keys: &[&str], value: impl Into<Value>) -> Self {
        Self { keys: keys.iter().map(|&key| key.to_owned()).collect(), value: value.into(), is_member: false }
    }

    pub fn member(keys: &[&str], value: impl Into<Value>) -> Self {
        Self { is_member: true, ..Self::new(keys, value) }
    }

    pub fn name(&self) -> String {
        self.keys.join(".")
    }

    pub fn holds_in(&self, settings: &Value) -> bool {
        find(settings, &self.keys).is_some_and(|found| match found.as_array().filter(|_| self.is_member) {
            Some(members) => members.contains(&self.value),
            None => *found == self.value,
        })
    }

    fn make(&self, document: &mut dyn Document) -> Option<MadeAssignment> {
        let settings = document.to_value();
        let existing_keys =
            (1..=self.keys.len()).take_while(|&end| find(&settings, &self.keys[..end]).is_some()).count();
        let before = find(&settings, &self.keys).cloned().unwrap_or_default();
        let value = match (self.is_member, &before) {
            (false, _) => self.value.clone(),
            (true, Value::Null) => vec![self.value.clone()].into(),
            (true, list) => list.as_array()?.iter().chain([&self.value]).cloned().collect(),
        };
        document.set(&self.keys, &value)?;
        self.holds_in(&document.to_value()).then_some(())?;
        Some(MadeAssignment {
            edit: self.clone(),
            existing_keys,
            before: if self.is_member { Value::Null } else { before },
        })
    }
}

impl MadeAssignment {
    /// Undoes the edit, unless the user has changed the setting since.
    fn undo(&self, document: &mut dyn Document) -> Option<()> {
        let Assignment { keys, value, is_member } = &self.edit;
        let settings = document.to_value();
        if self.edit.holds_in(&settings) {
            match find(&settings, keys)?.as_array().filter(|_| *is_member) {
                Some(members) => document.set(keys, &members.iter().filter(|it| *it != value).cloned().collect())?,
                None if self.existing_keys == keys.len() => document.set(keys, &self.before)?,
                None => document.remove(keys)?,
            }
        }
        for end in (self.existing_keys + 1..=keys.len()).rev() {
            if find(&document.to_value(), &keys[..end]).is_some_and(is_empty) {
                document.remove(&keys[..end])?;
            }
        }
        Some(())
    }
}

impl ChangedFile {
    /// Works out the file's new text without writing it. The `edits` replace pleat's `earlier` changes to the file. The
    /// text is `None` if the file needs no change.
    pub fn plan(path: &Path, edits: &[Assignment], earlier: Option<&Self>) -> anyhow::Result<(Self, Option<String>)> {
        let current = read(path)?;
        let original = match earlier {
            Some(earlier) => earlier.text_without_changes()?,
            None => current.clone(),
        };
        let mut changes = Vec::new();
        let text = rewrite(path, original.as_deref().unwrap_or_default(), |document| {
            for edit in edits {
                if !edit.holds_in(&document.to_value()) {
                    let unfit = || {
                        format!(
                            "pleat cannot set {} in {}, because a key on that path appears twice or has the wrong \
                             type; correct or remove that key",
                            edit.name(),
                            path.display()
                        )
                    };
                    changes.push(edit.make(document).with_context(unfit)?);
                }
            }
            Ok(())
        })?;
        let is_settled = current.as_deref().is_some_and(|current| parse(path, current).ok() == parse(path, &text).ok());
        if let Some(earlier) = earlier.filter(|earlier| is_settled && earlier.changes == changes) {
            return Ok((earlier.clone(), None));
        }
        let missing = path.ancestors().take_while(|it| it.symlink_metadata().is_err()).last().map(Path::to_owned);
        let created = missing.or_else(|| earlier?.created.clone()).filter(|_| original.is_none());
        let mut changed = Self { path: path.to_owned(), changes, created, written: hash(&text), original: None };
        let undone = changed.undo_in(&text)?;
        changed.original = original.filter(|original| *original != undone);
        Ok((changed, Some(text).filter(|text| Some(text) != current.as_ref())))
    }

    /// The text that the file would have without pleat's changes, or `None` if it would not exist.
    pub fn text_without_changes(&self) -> anyhow::Result<Option<String>> {
        let Some(current) = read(&self.path)? else { return Ok(None) };
        if let Some(original) = self.original.clone().filter(|_| hash(&current) == self.written) {
            return Ok(Some(original));
        }
        let text = self.undo_in(&current)?;
        let is_blank = text.chars().all(|letter| letter.is_whitespace() || "{}".contains(letter));
        Ok(Some(text).filter(|_| !(is_blank && self.created.is_some())))
    }

    pub fn undo(&self) -> anyhow::Result<()> {
        if let Some(text) = self.text_without_changes()? {
            return if read(&self.path)?.as_ref() == Some(&text) { Ok(()) } else { write(&self.path, &text) };
        }
        if self.path.exists() {
            std::fs::remove_file(&self.path).with_context(|| format!("cannot delete {}", self.path.display()))?;
        }
        let is_created = |folder: &&Path| self.created.as_ref().is_some_and(|created| folder.starts_with(created));
        // Removing a folder fails, harmlessly, if it now holds other files.
        self.path.ancestors().skip(1).take_while(is_created).for_each(|folder| _ = std::fs::remove_dir(folder));
        Ok(())
    }

    fn undo_in(&self, text: &str) -> anyhow::Result<String> {
        rewrite(&self.path, text, |document| {
            self.changes.iter().rev().for_each(|change| _ = change.undo(document));
            Ok(())
        })
    }
}

/// The file's text with its byte-order mark, or `None` if there is no such file.
pub fn read(path: &Path) -> anyhow::Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            anyhow::bail!("{} is not UTF-8 text; save the file as UTF-8", path.display())
        }
        text => text.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Parses `text` in the format that `path` implies.
pub fn parse(path: &Path, text: &str) -> anyhow::Result<Value> {
    Ok(open(path, text.trim_start_matches(BYTE_ORDER_MARK))?.to_value())
}

/// Replaces the file atomically. The file keeps its mode, and a symbolic link to it remains a link.
pub fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    let replace = || {
        let target = writable_target(path)?;
        let folder = target.parent().context("it has no folder")?;
        crate::files::create_private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        if let Ok(old) = target.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(target).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Fails if [`write()`] would certainly fail.
pub fn check_writable(path: &Path) -> anyhow::Result<()> {
    writable_target(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

fn writable_target(path: &Path) -> anyhow::Result<PathBuf> {
    let target = if path.is_symlink() { path.canonicalize().context("it links to nothing")? } else { path.to_owned() };
    ensure!(!target.metadata().is_ok_and(|file| file.permissions().readonly()), "it is read-only; make it writable");
    Ok(target)
}

/// Applies `change` to the text, preserving its byte-order mark and line endings.
fn rewrite(
    path: &Path,
    text: &str,
    change: impl FnOnce(&mut dyn Document) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    let body = text.trim_start_matches(BYTE_ORDER_MARK);
    let mut document = open(path, &body.replace("\r\n", "\n"))?;
    let before = document.to_value();
    change(&mut *document)?;
    if document.to_value() == before {
        return Ok(text.to_owned());
    }
    let ending = if body.contains("\r\n") { "\r\n" } else { "\n" };
    Ok(text[..text.len() - body.len()].to_owned() + &document.to_string().replace('\n', ending))
}

fn open(path: &Path, text: &str) -> anyhow::Result<Box<dyn Document>> {
    let document = match path.to_string_lossy().rsplit('.').next() {
        Some("env") => Ok(lines::open_env(text)),
        Some("yml") => Ok(lines::open_yaml(text)),
        Some("toml") => toml::open(text),
        _ => json::open(text),
    };
    document.map_err(|fault| anyhow::anyhow!("{} {fault}; correct it first", path.display()))
}

pub fn find<'a>(settings: &'a Value, keys: &[String]) -> Option<&'a Value> {
    keys.iter().try_fold(settings, |parent, key| parent.get(key).or_else(|| parent.get(key.parse::<usize>().ok()?)))
}

fn is_empty(value: &Value) -> bool {
    value.as_object().is_some_and(|table| table.is_empty()) || value.as_array().is_some_and(Vec::is_empty)
}

fn hash(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLES: [(&str, &str); 10] = [
        ("a.json", ""),
        ("a.json", "{}"),
        ("a.json", "{\"env\":{\"URL\":\"\\u0061\"},\"allow\":[\"x\"]}"),
        ("a.json", "\u{feff}{\r\n\t// Mine.\r\n\t\"env\": {\"KEY\": \"k\",},\r\n\t\"big\": 1e3\r\n}"),
        ("a.json", "{\n    \"env\": {},\r\n    \"allow\": [\n        \"x\"\n    ]\n}\n"),
        ("a.toml", ""),
        ("a.toml", "# Mine.\n"),
        ("a.toml", "# Mine.\r\nmodel = 'm'\r\n\r\n[env] # Mine too.\r\nURL  =  'old' # The gateway.\r\n"),
        ("a.toml", "env = { KEY = \"k\" }\nallow = []\nday = 2026-01-01"),
        ("a.toml", "\u{feff}env.KEY = \"k\"\n[[list]]\na = 1\n"),
    ];

    fn edits() -> [Assignment; 4] {
        let deep = Assignment::new(&["tools", "a.b"], serde_json::json!({"args": ["mcp"]}));
        [
            Assignment::new(&["top"], "new"),
            Assignment::new(&["env", "URL"], "new"),
            Assignment::member(&["allow"], "new"),
            deep,
        ]
    }

    fn changed(path: &Path, text: &str) -> (ChangedFile, String) {
        std::fs::write(path, text).unwrap();
        let (file, new) = ChangedFile::plan(path, &edits(), None).unwrap();
        write(path, new.as_ref().unwrap()).unwrap();
        (file, new.unwrap())
    }

    #[test]
    fn comments_stay_a_second_plan_changes_nothing_and_an_untouched_file_comes_back_byte_for_byte() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in SAMPLES {
            let path = folder.path().join(name);
            let (file, new) = changed(&path, text);
            assert!(edits().iter().all(|edit| edit.holds_in(&parse(&path, &new).unwrap())), "{new}");
            assert_eq!(
                ["Mine", "gateway"].map(|it| new.matches(it).count()),
                ["Mine", "gateway"].map(|it| text.matches(it).count())
            );
            assert_eq!(ChangedFile::plan(&path, &edits(), Some(&file)).unwrap(), (file.clone(), None));
            file.undo().unwrap();
            assert_eq!(read(&path).unwrap().unwrap(), text);
        }
    }

    #[test]
    fn the_user_s_later_edits_stay() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in SAMPLES {
            let path = folder.path().join(name);
            let (file, new) = changed(&path, text);
            let later = [
                Assignment::new(&["top"], "mine"),
                Assignment::new(&["env", "MORE"], "1"),
                Assignment::member(&["allow"], "y"),
            ];
            let with_later = |text: &str| {
                let make_all = |document: &mut dyn Document| {
                    later.iter().for_each(|edit| _ = edit.make(document).unwrap());
                    Ok(())
                };
                rewrite(&path, text, make_all).unwrap()
            };
            write(&path, &with_later(&new)).unwrap();
            file.undo().unwrap();
            let left = read(&path).unwrap().unwrap();
            assert_eq!(parse(&path, &left).unwrap(), parse(&path, &with_later(text)).unwrap(), "{left}");
            assert_eq!(left.matches("Mine").count(), text.matches("Mine").count(), "{left}");
        }
    }

    #[test]
    fn a_file_and_its_folders_that_pleat_made_go_again() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a/b/c.json", "a/b/c.toml"] {
            let path = folder.path().join(name);
            let (file, text) = ChangedFile::plan(&path, &edits(), None).unwrap();
            write(&path, &text.unwrap()).unwrap();
            file.undo().unwrap();
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }

    #[test]
    fn a_damaged_file_or_a_setting_of_another_kind_is_refused_without_showing_its_contents() {
        let folder = tempfile::tempdir().unwrap();
        let faults = [
            ("a.json", "{\n\"secret\" 1}", "line 2"),
            ("a.json", "[\"secret\"]", "object"),
            ("a.json", "{\"env\": \"secret\"}", "env.URL"),
            ("a.json", "{\"env\": {}, \"env\": {\"a\": \"secret\"}}", "twice"),
            ("a.toml", "\nkey = secret", "line 2"),
            ("a.toml", "allow = 'secret'", "allow"),
        ];
        for (name, text, cause) in faults {
            std::fs::write(folder.path().join(name), text).unwrap();
            let error = format!("{:#}", ChangedFile::plan(&folder.path().join(name), &edits(), None).unwrap_err());
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
