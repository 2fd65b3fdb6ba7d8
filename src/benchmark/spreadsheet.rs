//! Reads results from a CSV file with the columns `session`, `task` and `solved`.

use anyhow::{Context, bail, ensure};
use csv::{Position, ReaderBuilder, StringRecord, Trim};

use super::trial::{Trial, score_of};

const COLUMNS: [&str; 3] = ["session", "task", "solved"];
const SEPARATORS: [u8; 4] = *b",;\t|";
/// How many rows are searched for the header. A title or Excel's `sep=` line can come before it.
const MAX_ROWS_TO_HEADER: usize = 10;

/// Reads a trial from each row. `file` is the file's name for error messages.
pub(super) fn read(file: &str, text: &str) -> anyhow::Result<Vec<Trial>> {
    // The parser counts lines correctly only if they end in a bare line feed.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    for separator in SEPARATORS {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
        let mut rows = builder.from_reader(text.as_bytes()).into_records();
        let Some(header) = rows.by_ref().take(MAX_ROWS_TO_HEADER).flatten().find_map(|row| header_of(&row)) else {
            continue;
        };
        if let Some(name) = COLUMNS.iter().find(|name| header.iter().filter(|title| title == name).count() > 1) {
            bail!("two columns are called {name}; rename one");
        }
        let mut trials = Vec::new();
        for row in rows {
            let row = row?;
            // Files that were pasted together repeat their header, and can keep a code fence or a comment.
            let is_remark = row.len() == 1 && row.iter().all(|cell| cell.starts_with(['`', '#']));
            if is_remark || row.iter().all(str::is_empty) || header_of(&row).as_ref() == Some(&header) {
                continue;
            }
            let line = line_of(&row, &text);
            let trial = trial_of(&header, &row).with_context(|| format!("line {line}"))?;
            trials.push(Trial { place: format!("{file}, line {line}"), ..trial });
        }
        return Ok(trials);
    }
    let first_line = text.trim_start().lines().next().unwrap_or_default().to_lowercase();
    let titles: Vec<&str> =
        first_line.split(SEPARATORS.map(char::from)).map(|it| it.trim_matches([' ', '"'])).collect();
    let lacking: Vec<&str> = COLUMNS.into_iter().filter(|name| !titles.contains(name)).collect();
    bail!(
        "a CSV file needs the columns `session`, `task` and `solved`; missing from its first line: {}",
        lacking.join(", ")
    )
}

/// Returns the column titles in lower case, if this row is the header.
fn header_of(row: &StringRecord) -> Option<Vec<String>> {
    let titles: Vec<String> = row.iter().map(|title| title.trim_matches(['\u{feff}', '"']).to_lowercase()).collect();
    COLUMNS.iter().all(|name| titles.iter().any(|title| title == name)).then_some(titles)
}

/// The row's line number. The parser's own position is before any blank lines that it skipped.
fn line_of(row: &StringRecord, text: &str) -> u64 {
    let start = row.position().cloned().unwrap_or_else(Position::new);
    start.line() + text.bytes().skip(start.byte() as usize).take_while(|&byte| byte == b'\n').count() as u64
}

fn trial_of(header: &[String], row: &StringRecord) -> anyhow::Result<Trial> {
    ensure!(
        row.iter().skip(header.len()).all(str::is_empty),
        "it has more cells than the header; put quotes around a cell that holds the separator"
    );
    let mut trial = Trial::default();
    for (title, cell) in header.iter().zip(row) {
        // The parser treats a quote after a space as ordinary text, so strip it here.
        let cell = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell);
        let is_key = COLUMNS.contains(&title.as_str());
        ensure!(!is_key || !cell.contains('\n'), "its {title} runs over several lines; add the missing closing quote");
        match title.as_str() {
            "task" => cell.clone_into(&mut trial.task),
            "session" | "solved" if cell.is_empty() => {}
            "session" => trial.sessions.push(cell.to_owned()),
            "solved" => {
                let score = score_of(cell).filter(|score| (0.0..=1.0).contains(score));
                let score = score.with_context(|| format!("solved is '{cell}'; write yes or no, or 1 or 0"))?;
                trial.scores.push((title.clone(), score));
            }
            _ => _ = trial.labels.insert(title.clone(), cell.to_owned()),
        }
    }
    Ok(trial)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(text: &str) -> Vec<String> {
        let row =
            |it: Trial| format!("{} {:?} {} {:?}", it.place, it.sessions, it.task, it.scores.first().map(|it| it.1));
        read("f", text).unwrap().into_iter().map(row).collect()
    }

    #[test]
    fn a_file_as_spreadsheets_save_it_reads_like_a_clean_one() {
        let clean = rows("session,task,solved\na,one,1\nb,two,0\n");
        assert_eq!(clean, [r#"f, line 2 ["a"] one Some(1.0)"#, r#"f, line 3 ["b"] two Some(0.0)"#]);
        for text in [
            "Solved;Task;Session;\r\nWAHR;one;a;\r\nFALSCH;two;b;\r\n;;;\r\n",
            "SESSION\t task \tSOLVED\ra\tone\t1,0\rb\ttwo\t0%",
            "\"session\", \"task\", \"solved\"\n\"a\", \"one\", \"Yes\"\n\"b\", \"two\", \"no\"\nsession,task,solved\n```\n",
        ] {
            assert_eq!(rows(text), clean, "{text}");
        }
        assert_eq!(rows("sep=;\nsession;task;solved\n\n\na;x, y\n"), [r#"f, line 5 ["a"] x, y None"#]);
    }

    #[test]
    fn a_fault_names_its_line_and_the_fix() {
        for (text, message) in [
            ("session,task,solved\r\na,one,1\r\nb,two,maybe", "line 3: solved is 'maybe'; write yes or no"),
            ("session,task,solved\na,one,7", "line 2: solved is '7'"),
            ("session,task,solved\na,one,0,5", "line 2: it has more cells than the header"),
            ("session,task,solved\na,\"one,1\nb,two,1", "line 2: its task runs over several lines"),
            ("session,task,solved,Solved\na,one,1,0", "two columns are called solved"),
            ("session,task,passed\na,one,1", "missing from its first line: solved"),
        ] {
            let error = format!("{:#}", read("f", text).err().unwrap());
            assert!(error.contains(message), "{error}");
        }
    }
}
