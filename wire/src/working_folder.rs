//! Finds a harness's working folder in the prompt, where the harness states it to the model.

use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::json::Json;

/// The text before the path in the JSON of Claude Code, OpenCode and older Claude Code, Codex, Cline and pi.
const LEADS: [&str; 5] = [
    r"\\n - Primary working directory: ",
    r"<env>\\n *Working directory: ",
    r"\\n +<cwd>",
    r"\\n\d\. Working Directory: ",
    r"\\nCurrent working directory: ",
];
/// The characters of a JSON string up to the end of the line, the tag or the string.
const PATH: &str = r#"((?:[^"<\\]|\\[^nr])+)"#;

/// The name of the working folder: the last segment of the first such path in a request's body.
pub fn working_folder_name(body: &[u8]) -> Option<String> {
    static PATTERN: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(&format!("(?:{}){PATH}", LEADS.join("|"))).ok());
    let quoted = [b"\"", PATTERN.as_ref()?.captures(body)?.get(1)?.as_bytes(), b"\""].concat();
    let path = Json::new(&quoted).text();
    path.trim().rsplit(['/', '\\']).find(|part| !part.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_harness_s_wording_gives_the_folder_and_a_mention_gives_none() {
        let cases = [
            ("Here: \n - Primary working directory: /home/ann/my shop\n - Is a git repository", Some("my shop")),
            ("<env>\n  Working directory: C:\\Users\\ann\\new\r\n", Some("new")),
            ("<environment_context>\n  <cwd>/srv/café \"1\"/</cwd>", Some("café \"1\"")),
            ("3. IDE: Terminal Shell\n4. Working Directory: /a/b\n", Some("b")),
            ("Current date: today\nCurrent working directory: /a/c", Some("c")),
            ("My working directory: /a/d", None),
            ("\nCurrent working directory: /", None),
        ];
        for (text, name) in cases {
            let body = serde_json::json!({"content": text}).to_string();
            assert_eq!(working_folder_name(body.as_bytes()).as_deref(), name, "{text}");
        }
    }
}
