//! Tools and response formats, written out as each provider shows them to its model.

use std::fmt::Write;

use serde_json::{Value, json};

use super::framing::Family;
use crate::{Format, Tool};

/// The depth is limited because a schema can refer to itself.
const MAX_SCHEMA_DEPTH: usize = 8;
/// References can expand a schema exponentially. No real one comes near this size.
const MAX_TYPE: usize = 1 << 20;

pub(super) fn tool(tool: &Tool, family: Family, annotates: bool) -> String {
    match (family, &tool.schema) {
        (Family::OpenAi { .. } | Family::OldOpenAi, Some(schema)) => typescript(tool, schema, annotates),
        (Family::Claude { .. }, Some(schema)) => {
            spaced(&json!({"description": tool.description, "name": &*tool.name, "parameters": schema}))
        }
        _ => tool.json.clone(),
    }
}

pub(super) fn format(format: &Format, family: Family) -> String {
    if matches!(family, Family::Claude { .. }) {
        return spaced(&format.schema);
    }
    let mut schema = format.schema.clone();
    trim(&mut schema);
    format!("{}\n\n{}{schema}", format.name, comment(&format.description))
}

/// Removes the keywords that only constrain decoding.
fn trim(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|name, value| match name.as_str() {
                "additionalProperties" | "strict" => !value.is_boolean(),
                "required" => !value.is_array(),
                "$schema" => false,
                _ => true,
            });
            fields.values_mut().for_each(trim);
        }
        Value::Array(elements) => elements.iter_mut().for_each(trim),
        _ => {}
    }
}

/// JSON as Python writes it, with a space after each comma and colon.
pub(super) fn spaced(value: &Value) -> String {
    let join = |members: Vec<String>| members.join(", ");
    match value {
        Value::Array(elements) => format!("[{}]", join(elements.iter().map(spaced).collect())),
        Value::Object(fields) => {
            format!(
                "{{{}}}",
                join(fields.iter().map(|(name, value)| format!("{}: {}", json!(name), spaced(value))).collect())
            )
        }
        scalar => scalar.to_string(),
    }
}

/// OpenAI declares each function as a TypeScript type.
fn typescript(tool: &Tool, schema: &Value, annotates: bool) -> String {
    let mut writer = TypeWriter { root: schema, annotates, text: comment(&tool.description) };
    let _ = write!(writer.text, "type {} = (", tool.name);
    if schema["properties"].as_object().is_some_and(|properties| !properties.is_empty()) {
        writer.text += "_: ";
        writer.annotate(schema);
        writer.object(schema, 0);
    }
    writer.text + ") => any;\n\n"
}

fn comment(text: &str) -> String {
    text.lines().map(|line| format!("// {line}\n")).collect()
}

struct TypeWriter<'a> {
    root: &'a Value,
    annotates: bool,
    text: String,
}

impl TypeWriter<'_> {
    fn annotate(&mut self, schema: &Value) {
        if self.annotates {
            self.text += &comment(schema["title"].as_str().unwrap_or_default());
            for bound in ["minimum", "maximum"].into_iter().filter(|bound| schema[bound].is_number()) {
                self.text += &comment(&format!("{bound}: {}", schema[bound]));
            }
        }
    }

    fn object(&mut self, schema: &Value, depth: usize) {
        let Some(properties) = schema["properties"].as_object().filter(|properties| !properties.is_empty()) else {
            self.text += "object";
            return;
        };
        self.text += "{\n";
        for (name, property) in properties {
            let is_required = schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
            self.annotate(property);
            self.text += &comment(property["description"].as_str().unwrap_or_default());
            let _ = write!(self.text, "{name}{}: ", if is_required { "" } else { "?" });
            self.value(property, depth + 1);
            let _ = match property.get("default") {
                Some(Value::String(default)) => writeln!(self.text, ", // default: {default}"),
                Some(default) => writeln!(self.text, ", // default: {default}"),
                None => writeln!(self.text, ","),
            };
        }
        self.text += "}";
    }

    fn value(&mut self, schema: &Value, depth: usize) {
        let target = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.trim_start_matches('#')));
        let options = ["anyOf", "oneOf", "allOf"].into_iter().find_map(|keyword| schema[keyword].as_array());
        if depth > MAX_SCHEMA_DEPTH || self.text.len() > MAX_TYPE {
            self.text += "any";
        } else if let Some(target) = target {
            self.value(target, depth + 1);
        } else if let Some(values) = schema["enum"].as_array() {
            self.union(values, |writer, value| writer.text += &value.to_string());
        } else if let Some(options) = options {
            self.union(options, |writer, option| writer.value(option, depth + 1));
        } else if let Some(types) = schema["type"].as_array() {
            self.union(types, |writer, name| writer.named(name, schema, depth));
        } else {
            self.named(&schema["type"], schema, depth);
        }
    }

    fn named(&mut self, name: &Value, schema: &Value, depth: usize) {
        match name.as_str().unwrap_or("any") {
            "object" => self.object(schema, depth),
            "array" => {
                self.value(&schema["items"], depth + 1);
                self.text += "[]";
            }
            "integer" => self.text += "number",
            name => self.text += name,
        }
    }

    fn union(&mut self, members: &[Value], write: impl Fn(&mut Self, &Value)) {
        for (index, member) in members.iter().enumerate() {
            self.text += if index == 0 { "" } else { " | " };
            write(self, member);
        }
    }
}
