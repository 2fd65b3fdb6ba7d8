//! Splits a file into JSON values: one document, the elements of a list, or one value per line.

use bytes::Bytes;

use crate::json::{Cursor, Json, SyntaxError};

pub struct Records {
    pub values: Vec<Bytes>,
    /// The numbers of the lines that hold no complete value, as left by a crash or a running harness.
    pub torn_lines: Vec<usize>,
}

impl Records {
    pub fn of(file: &Bytes) -> Result<Self, SyntaxError> {
        Self::intact(file).or_else(|error| Some(Self::by_line(file)).filter(|it| !it.values.is_empty()).ok_or(error))
    }

    fn intact(file: &Bytes) -> Result<Self, SyntaxError> {
        let mut cursor = Cursor::new(file, 0);
        let mut values = Vec::new();
        while cursor.peek().is_some() {
            let value = cursor.value()?;
            let members = if value.is_array() { value.elements() } else { vec![value] };
            values.extend(members.iter().map(|member| file.slice(member.span())));
        }
        Ok(Self { values, torn_lines: Vec::new() })
    }

    /// Reads one record per line. An indented line is part of a damaged document, and does not count as a record.
    fn by_line(file: &Bytes) -> Self {
        let mut records = Self { values: Vec::new(), torn_lines: Vec::new() };
        for (line, number) in file.split(|&byte| byte == b'\n').zip(1..) {
            if line.starts_with(b"{") && Json::new(line).is_valid() {
                records.values.push(file.slice_ref(line));
            } else if !line.trim_ascii().is_empty() {
                records.torn_lines.push(number);
            }
        }
        records
    }
}
