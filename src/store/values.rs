//! The values that both databases hold, which are integers and text. Reading a value as the wrong type is an error.

use super::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    Integer(i64),
    Text(String),
    Null,
}

pub struct Row(pub(super) Vec<Value>);

pub trait FromValue: Sized {
    fn from_value(value: &Value) -> Option<Self>;
}

impl Row {
    pub fn get<T: FromValue>(&self, column: usize) -> Result<T> {
        self.0.get(column).and_then(T::from_value).ok_or_else(|| wrong_type(column))
    }

    /// Reads a sum, which SQL gives as NULL when there are no rows.
    pub fn sum(&self, column: usize) -> Result<i64> {
        Ok(self.get::<Option<i64>>(column)?.unwrap_or(0))
    }
}

pub(super) fn wrong_type(column: usize) -> Error {
    Error::Failed(format!("column {} of a row has a value of the wrong type; was the store edited?", column + 1))
}

impl Value {
    /// The parameter that [`Connection::list`](super::Connection::list) reads as a table.
    pub fn list(strings: impl IntoIterator<Item = String>) -> Self {
        serde_json::Value::from_iter(strings.into_iter().map(|text| Self::storable(&text))).to_string().into()
    }

    /// Replaces each NUL, which PostgreSQL cannot store.
    pub fn storable(text: &str) -> String {
        text.replace('\0', "\u{fffd}")
    }
}

impl FromValue for i64 {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Integer(integer) = value { Some(*integer) } else { None }
    }
}

impl FromValue for String {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Text(text) = value { Some(text.clone()) } else { None }
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Option<Self> {
        if *value == Value::Null { Some(None) } else { T::from_value(value).map(Some) }
    }
}

impl From<i64> for Value {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(Self::storable(text))
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        if text.contains('\0') { text.as_str().into() } else { Self::Text(text) }
    }
}
