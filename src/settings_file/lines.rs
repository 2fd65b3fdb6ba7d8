//! Edits files that have one setting per line: a `.env` file, or the top level of a YAML file. All other lines are left
//! unchanged.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::Document;

/// The pattern of a `.env` line. Node's dotenv also accepts a colon as the separator.
static ENV_LINE: LazyLock<Option<Regex>> =
    LazyLock::new(|| line_pattern(r"[ \t]*(?:export[ \t]+)?([\w.-]+)(?:[ \t]*=|:[ \t])"));
static YAML_LINE: LazyLock<Option<Regex>> = LazyLock::new(|| line_pattern(r#"["']?([\w-]+)["']?[ \t]*:"#));
static REFERENCE: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\$\{(\w+)(?::-([^}]*))?\}").ok());

struct Lines {
    text: String,
    pattern: Option<&'static Regex>,
    /// The separator that pleat writes between a name and its value.
    separator: &'static str,
}

/// The parts of a line that sets a value.
struct SettingLine<'a> {
    line: std::ops::Range<usize>,
    name: &'a str,
    /// The value, including its quotes but not a trailing comment.
    value: std::ops::Range<usize>,
}

pub(super) fn open_env(text: &str) -> Box<dyn Document> {
    Box::new(Lines { text: text.to_owned(), pattern: ENV_LINE.as_ref(), separator: "=" })
}

pub(super) fn open_yaml(text: &str) -> Box<dyn Document> {
    Box::new(Lines { text: text.to_owned(), pattern: YAML_LINE.as_ref(), separator: ": " })
}

/// The value of a setting, with each `${NAME}` or `${NAME:-default}` expanded from the same file or from `variable`. A
/// name that is set in neither is left as it is.
pub fn expanded(settings: &Value, name: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let value = REFERENCE.as_ref()?.replace_all(settings[name].as_str()?, |parts: &regex::Captures<'_>| {
        let in_file = settings[&parts[1]].as_str().filter(|_| parts[1] != *name).map(str::to_owned);
        let by_default = || parts.get(2).map_or(&parts[0], |it| it.as_str()).to_owned();
        in_file.or_else(|| variable(&parts[1])).unwrap_or_else(by_default)
    });
    Some(value.into_owned())
}

/// Builds a pattern for a line that starts with `lead`. `lead` captures the name, and the rest captures the value.
fn line_pattern(lead: &str) -> Option<Regex> {
    // A quoted value can span lines, and those lines must not be read as settings.
    let value = r#"("(?:[^"\\]|\\.)*"|'[^']*'|[^\s\#](?:\S|[ \t]+[^\s\#])*|)"#;
    Regex::new(&format!(r"(?m)^{lead}[ \t]*{value}.*\n?")).ok()
}

impl Lines {
    fn settings(&self) -> Vec<SettingLine<'_>> {
        let Some(pattern) = self.pattern else { return Vec::new() };
        let found = pattern.captures_iter(&self.text).filter_map(|parts| {
            Some(SettingLine {
                line: parts.get(0)?.range(),
                name: parts.get(1)?.as_str(),
                value: parts.get(2)?.range(),
            })
        });
        found.collect()
    }

    /// Finds the line that sets a name. If there are several, the last one counts.
    fn find(&self, keys: &[String]) -> Option<SettingLine<'_>> {
        self.settings().into_iter().rfind(|setting| *keys == [setting.name])
    }
}

impl Document for Lines {
    fn to_value(&self) -> Value {
        let value = |setting: &SettingLine<'_>| self.text[setting.value.clone()].trim_matches(['"', '\'']).to_owned();
        self.settings().iter().map(|setting| (setting.name, value(setting))).collect()
    }

    fn set(&mut self, keys: &[String], value: &Value) -> Option<()> {
        let ([name], Some(value)) = (keys, value.as_str()) else { return None };
        match self.find(keys).map(|setting| setting.value) {
            Some(old) => {
                let quote = self.text[old.clone()].matches(['"', '\'']).next().unwrap_or_default().to_owned();
                self.text.replace_range(old, &format!("{quote}{value}{quote}"));
            }
            None => {
                let start = if self.text.is_empty() || self.text.ends_with('\n') { "" } else { "\n" };
                self.text += &format!("{start}{name}{}{value}\n", self.separator);
            }
        }
        Some(())
    }

    fn remove(&mut self, keys: &[String]) -> Option<()> {
        let line = self.find(keys)?.line;
        self.text.replace_range(line, "");
        Some(())
    }
}

impl fmt::Display for Lines {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        text.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_value_that_counts_is_replaced() {
        let before = "URL=a\n# URL=b\nexport URL = 'c#d' # Mine.\nKEY=\"x\nURL=e\"\nMORE=f g # h";
        let mut document = open_env(before);
        assert_eq!(document.to_value(), serde_json::json!({"URL": "c#d", "KEY": "x\nURL=e", "MORE": "f g"}));
        ["URL", "NEW"].into_iter().for_each(|name| document.set(&[name.to_owned()], &"new".into()).unwrap());
        assert_eq!(document.to_string(), before.replace("c#d", "new") + "\nNEW=new\n");

        let settings = open_env("HOST: h\nURL=\"${HOST}:${PORT}/${URL:-v1}/${NONE}\"").to_value();
        let variable = |name: &str| (name == "PORT").then(|| "9".to_owned());
        assert_eq!(expanded(&settings, "URL", variable).unwrap(), "h:9/v1/${NONE}");

        let mut document = open_yaml("'base': http://a#b # Mine.\nlist:\n  base: c\n");
        document.set(&["base".to_owned()], &"new".into()).unwrap();
        assert_eq!(document.to_string(), "'base': new # Mine.\nlist:\n  base: c\n");
    }
}
