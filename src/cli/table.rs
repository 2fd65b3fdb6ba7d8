//! Tables and bars for the terminal.

use pleat_wire::numbers::grouped;
use unicode_width::UnicodeWidthStr;

use pleat_wire::tokens::Sections;

const BAR_WIDTH: u64 = 32;

/// Formats rows as a table. The columns for which `numeric` is true are aligned to the right.
pub fn columns(rows: &[Vec<String>], numeric: impl Fn(usize) -> bool) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| Some(plain(row.get(column)?).width())).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().map(|cell| plain(cell)).zip(&widths).enumerate();
        let cells = cells.map(|(column, (cell, width))| {
            let padding = " ".repeat(width - cell.width());
            if numeric(column) { padding + &cell } else { cell + &padding }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// Replaces control characters with spaces. Names come from clients and files, and must not control the terminal.
pub fn plain(name: &str) -> String {
    name.chars().map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// Formats one line with a bar for each section that has tokens.
pub fn sections(sections: &Sections) -> String {
    let total = sections.total().max(1);
    let rows = sections.iter().filter(|(_, tokens)| *tokens > 0).map(|(section, tokens)| {
        let bar = "█".repeat((tokens * BAR_WIDTH).div_ceil(total) as usize);
        vec![format!("  {}", section.label()), grouped(tokens), percent(tokens as f64 / total as f64), bar]
    });
    columns(&rows.collect::<Vec<_>>(), |column| column == 1 || column == 2)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
