//! What both databases offer. Parameters are written `$1`, `$2`, ... and values are integers or text.

use super::Result;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    Integer(i64),
    Text(String),
    Null,
}

pub struct Row(pub(super) Vec<Value>);

pub trait Connection: Send {
    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>>;

    /// Statements without parameters.
    fn batch(&mut self, sql: &str) -> Result<()>;

    /// Starts a transaction that waits for all others with the same `lock`.
    fn begin(&mut self, lock: i64) -> Result<()>;

    /// A table expression for the strings of the JSON array in `$1`, with the columns `key` (position) and `value`.
    fn list(&self) -> &'static str;

    /// While a request waits, statements get less time.
    fn set_hurried(&mut self, _is_hurried: bool) {}

    fn is_open(&self) -> bool {
        true
    }
}

/// On an error the store closes the connection, which rolls the transaction back.
pub fn transaction<T>(
    connection: &mut dyn Connection,
    lock: i64,
    work: impl FnOnce(&mut dyn Connection) -> Result<T>,
) -> Result<T> {
    connection.begin(lock)?;
    let value = work(connection)?;
    connection.batch("COMMIT")?;
    Ok(value)
}

impl Row {
    /// 0 for NULL, which is what a sum of nothing is.
    pub fn integer(&self, column: usize) -> i64 {
        if let Some(Value::Integer(value)) = self.0.get(column) { *value } else { 0 }
    }

    pub fn text(&self, column: usize) -> &str {
        if let Some(Value::Text(text)) = self.0.get(column) { text } else { "" }
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<&str> for Value {
    /// PostgreSQL cannot hold a NUL in text.
    fn from(text: &str) -> Self {
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        if text.contains('\0') { text.as_str().into() } else { Self::Text(text) }
    }
}
