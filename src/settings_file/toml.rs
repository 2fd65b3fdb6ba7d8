//! Edits TOML settings in place, preserving comments and layout.

use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::Document;

pub(super) fn open(text: &str) -> Result<Box<dyn Document>, String> {
    // The parser's own message is not shown, because it quotes the line, which can hold a key.
    let document: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| {
        format!("is not valid TOML on line {}", crate::files::line_at(text, error.span().map_or(0, |span| span.start)))
    })?;
    Ok(Box::new(document))
}

impl Document for DocumentMut {
    fn to_value(&self) -> Value {
        ::toml::from_str(&self.to_string()).unwrap_or_default()
    }

    fn set(&mut self, keys: &[String], value: &Value) -> Option<()> {
        let (last, parents) = keys.split_last()?;
        let mut parent: &mut dyn TableLike = self.as_table_mut();
        for key in parents {
            if !parent.contains_key(key) {
                let mut table = Table::new();
                table.set_implicit(true);
                parent.insert(key, table.into());
            }
            parent = parent.get_mut(key)?.as_table_like_mut()?;
        }
        let mut new: toml_edit::Value = ::toml::Value::try_from(value).ok()?.to_string().parse().ok()?;
        match parent.get_mut(last).and_then(Item::as_value_mut) {
            Some(old) => {
                *new.decor_mut() = old.decor().clone();
                *old = new;
            }
            None => _ = parent.insert(last, new.into()),
        }
        Some(())
    }

    fn remove(&mut self, keys: &[String]) -> Option<()> {
        let (last, parents) = keys.split_last()?;
        let root: &mut dyn TableLike = self.as_table_mut();
        let parent = parents.iter().try_fold(root, |table, key| table.get_mut(key)?.as_table_like_mut())?;
        // `toml_edit` removes the comments above a key together with it. They are the user's, so they move to the end
        // of the file.
        let above = parent.key(last)?.leaf_decor().prefix().and_then(|it| it.as_str()).unwrap_or_default().to_owned();
        parent.remove(last)?;
        if above.contains('#') {
            let trailing = format!("{}{above}", self.trailing().as_str().unwrap_or_default());
            self.set_trailing(trailing);
        }
        Some(())
    }
}
