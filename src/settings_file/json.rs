//! Edits JSON settings in place, allowing comments and trailing commas.

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde_json::Value;

use super::Document;

pub(super) fn open(text: &str) -> Result<Box<dyn Document>, String> {
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    let root = CstRootNode::parse(text, &options)
        .map_err(|error| format!("is not valid JSON on line {}", error.line_display()))?;
    match root.value() {
        Some(value) if value.as_object().is_none() => Err("is not a JSON object".to_owned()),
        _ => Ok(Box::new(root)),
    }
}

impl Document for CstRootNode {
    fn to_value(&self) -> Value {
        self.to_serde_value().unwrap_or_default()
    }

    fn set(&mut self, keys: &[String], value: &Value) -> Option<()> {
        let (last, parents) = keys.split_last()?;
        let parent = descend(self.object_value_or_create()?, parents, CstObject::object_value_or_create)?;
        match parent.get(last) {
            Some(property) => match property.array_value().zip(value.as_array()) {
                // The list is edited member by member, so that the remaining members keep their layout and comments.
                Some((list, members)) => {
                    let old = list.to_serde_value()?;
                    let is_gone = |member: &Value| !members.contains(member);
                    let gone =
                        list.elements().into_iter().filter(|it| it.to_serde_value().as_ref().is_some_and(is_gone));
                    gone.for_each(|member| member.remove());
                    let new = members.iter().filter(|member| !old.as_array().is_some_and(|old| old.contains(member)));
                    new.for_each(|member| _ = list.append(input(member)));
                }
                None => property.set_value(input(value)),
            },
            None => _ = parent.append(last, input(value)),
        }
        Some(())
    }

    fn remove(&mut self, keys: &[String]) -> Option<()> {
        let (last, parents) = keys.split_last()?;
        let parent = descend(self.object_value()?, parents, CstObject::object_value)?;
        parent.get(last)?.remove();
        Some(())
    }
}

/// Follows the keys down to an object. `child` looks up or creates a nested object by name.
fn descend(object: CstObject, keys: &[String], child: fn(&CstObject, &str) -> Option<CstObject>) -> Option<CstObject> {
    let Some((key, rest)) = keys.split_first() else { return Some(object) };
    match (object.array_value(key), rest) {
        (Some(list), [index, rest @ ..]) => {
            descend(list.elements().get(index.parse::<usize>().ok()?)?.as_object()?, rest, child)
        }
        _ => descend(child(&object, key)?, rest, child),
    }
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(*value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(members) => CstInputValue::Array(members.iter().map(input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(key, it)| (key.clone(), input(it))).collect())
        }
    }
}
