//! Reads JSON in place. Values are spans of the original bytes, so anything that is not edited is forwarded exactly as
//! it came. That includes what a normal parser would reject or round, such as lone surrogates, huge numbers and deep
//! nesting.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserializer as _;
use serde::de::{IgnoredAny, Visitor};

pub type Span = Range<usize>;

/// A value nested deeper than this is treated as raw bytes, which keeps walks linear and prevents a stack overflow.
pub const MAX_DEPTH: usize = 24;

#[derive(Debug, thiserror::Error)]
#[error("expected {expected} at line {line}, column {column}")]
pub struct SyntaxError {
    expected: &'static str,
    line: usize,
    column: usize,
}

/// Steps through the punctuation of an object or array, and leaves the values to `serde_json`.
pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    /// The next byte that is not white space.
    pub fn peek(&mut self) -> Option<u8> {
        self.position += self.bytes.get(self.position..)?.iter().take_while(|byte| byte.is_ascii_whitespace()).count();
        self.bytes.get(self.position).copied()
    }

    pub fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.position += usize::from(found);
        found
    }

    pub fn expect(&mut self, byte: u8, expected: &'static str) -> Result<(), SyntaxError> {
        if self.eat(byte) { Ok(()) } else { Err(self.error(expected)) }
    }

    pub fn value(&mut self) -> Result<Json<'a>, SyntaxError> {
        self.peek();
        let start = self.position;
        let rest = self.bytes.get(self.position..).unwrap_or_default();
        let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
        match values.next() {
            Some(Ok(_)) => {
                self.position += values.byte_offset();
                Ok(Json { bytes: &rest[..values.byte_offset()], start })
            }
            Some(Err(error)) => {
                let lines = rest.split_inclusive(|&byte| byte == b'\n').take(error.line().saturating_sub(1));
                self.position += lines.map(<[u8]>::len).sum::<usize>() + error.column().saturating_sub(1);
                Err(self.error(if error.is_eof() { "the rest of the JSON" } else { "valid JSON" }))
            }
            None => Err(self.error("a value")),
        }
    }

    /// Reads a field's name and the colon after it.
    pub fn key(&mut self) -> Result<Json<'a>, SyntaxError> {
        if self.peek() != Some(b'"') {
            return Err(self.error("a field name in double quotes"));
        }
        let key = self.value()?;
        self.expect(b':', "a colon")?;
        Ok(key)
    }

    pub fn error(&self, expected: &'static str) -> SyntaxError {
        let before = self.bytes.get(..self.position).unwrap_or(self.bytes);
        let column = before.iter().rev().take_while(|&&byte| byte != b'\n').count() + 1;
        SyntaxError { expected, line: memchr::memchr_iter(b'\n', before).count() + 1, column }
    }
}

/// A JSON value, or a missing one. Looking up something that a value does not have gives a missing value, never an
/// error.
#[derive(Clone, Copy, Default)]
pub struct Json<'a> {
    pub bytes: &'a [u8],
    start: usize,
}

#[derive(Default)]
pub struct Object<'a> {
    pub fields: Vec<Field<'a>>,
}

pub struct Field<'a> {
    pub name: Cow<'a, str>,
    pub key: Json<'a>,
    pub value: Json<'a>,
}

impl<'a> Json<'a> {
    /// Wraps `bytes`. The spans of the value's members are relative to their start.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.trim_ascii(), start: bytes.len() - bytes.trim_ascii_start().len() }
    }

    pub fn at(bytes: &'a [u8], span: Span) -> Self {
        Self { start: span.start, bytes: bytes.get(span).unwrap_or_default() }
    }

    pub fn is_valid(self) -> bool {
        serde_json::from_slice::<IgnoredAny>(self.bytes).is_ok()
    }

    pub fn span(self) -> Span {
        self.start..self.start + self.bytes.len()
    }

    /// Whether the value is neither missing nor null.
    pub fn is_present(self) -> bool {
        !self.bytes.is_empty() && self.bytes != b"null"
    }

    pub fn is_true(self) -> bool {
        self.bytes == b"true"
    }

    pub fn is_string(self) -> bool {
        self.bytes.starts_with(b"\"")
    }

    pub fn is_array(self) -> bool {
        self.bytes.starts_with(b"[")
    }

    pub fn is_object(self) -> bool {
        self.bytes.starts_with(b"{")
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_present() { self } else { other }
    }

    pub fn raw(self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.bytes)
    }

    /// The decoded string, or "" for any other value. Invalid Unicode becomes U+FFFD.
    pub fn text(self) -> Cow<'a, str> {
        struct Lossy;
        impl<'de> Visitor<'de> for Lossy {
            type Value = Cow<'de, str>;
            fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str("a string")
            }
            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(std::str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
            }
            fn visit_bytes<E: serde::de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
                Ok(Cow::Owned(Lossy.visit_borrowed_bytes::<E>(bytes)?.into_owned()))
            }
        }
        if !self.is_string() {
            return Cow::Borrowed("");
        }
        serde_json::Deserializer::from_slice(self.bytes).deserialize_bytes(Lossy).unwrap_or_default()
    }

    /// The value as a non-negative number, even if it is written as a string.
    pub fn number(self) -> Option<f64> {
        self.raw().trim_matches('"').parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    }

    /// A count of tokens, capped so that no sum or product of counts can overflow.
    pub fn count(self) -> Option<u64> {
        self.number().map(|number| u64::from(number as u32))
    }

    pub fn get(self, name: &str) -> Self {
        self.object().get(name)
    }

    pub fn object(self) -> Object<'a> {
        let mut cursor = Cursor::new(self.bytes, 0);
        let mut fields = Vec::new();
        let mut more = cursor.eat(b'{') && !cursor.eat(b'}');
        while more && let (Ok(key), Ok(value)) = (cursor.key(), cursor.value()) {
            fields.push(Field { name: key.text(), key: self.member(key), value: self.member(value) });
            more = cursor.eat(b',');
        }
        Object { fields }
    }

    pub fn elements(self) -> Vec<Self> {
        if self.is_array() { self.values_from(1) } else { Vec::new() }
    }

    /// The values in a comma-separated slice of an array.
    pub fn sequence(self) -> Vec<Self> {
        self.values_from(0)
    }

    fn values_from(self, position: usize) -> Vec<Self> {
        let mut cursor = Cursor::new(self.bytes, position);
        let mut values = Vec::new();
        let mut more = !cursor.eat(b']');
        while more && let Ok(value) = cursor.value() {
            values.push(self.member(value));
            more = cursor.eat(b',');
        }
        values
    }

    fn member(self, member: Self) -> Self {
        Self { start: self.start + member.start, ..member }
    }

    /// The value as a tree, even where a string in it is not valid Unicode. `None` if it is nested too deeply.
    pub fn to_value(self) -> Option<serde_json::Value> {
        fn mended(value: Json<'_>, depth: usize) -> Option<serde_json::Value> {
            let member = |member| mended(member, depth + 1);
            serde_json::from_slice(value.bytes).ok().or_else(|| match value.bytes.first() {
                _ if depth > MAX_DEPTH => None,
                Some(b'{') => value.object().fields.into_iter().map(|it| Some((it.name, member(it.value)?))).collect(),
                Some(b'[') => value.elements().into_iter().map(member).collect(),
                _ => Some(value.text().into()),
            })
        }
        mended(self, 0)
    }

    /// Hashes the value's meaning, ignoring key order, white space, escapes and cache marks.
    pub fn hash_meaning(self, hasher: &mut blake3::Hasher, depth: usize) {
        hasher.update(self.bytes.get(..1).unwrap_or_default());
        if self.is_object() && depth < MAX_DEPTH {
            for field in self.object().sorted().iter().filter(|field| field.name != "cache_control") {
                hash_text(hasher, &field.name);
                field.value.hash_meaning(hasher, depth + 1);
            }
        } else if self.is_array() && depth < MAX_DEPTH {
            self.elements().into_iter().for_each(|element| element.hash_meaning(hasher, depth + 1));
        } else {
            hash_text(hasher, &if self.is_string() { self.text() } else { self.raw() });
        }
        hasher.update(b";");
    }
}

impl<'a> Object<'a> {
    /// The value of a field. If two fields have the name, the last counts, as in most parsers.
    pub fn get(&self, name: &str) -> Json<'a> {
        self.fields.iter().rfind(|field| field.name == name).map(|field| field.value).unwrap_or_default()
    }

    pub fn sorted(mut self) -> Vec<Field<'a>> {
        self.fields.sort_by(|a, b| a.name.cmp(&b.name));
        self.fields
    }
}

pub fn hash_text(hasher: &mut blake3::Hasher, text: &str) {
    hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
}

/// Estimates the number of values in a document by counting its commas and opening brackets outside strings.
pub fn count_values(mut rest: &[u8]) -> usize {
    let mut values = 0;
    loop {
        let outside = memchr::memchr(b'"', rest).unwrap_or(rest.len());
        values += rest[..outside].iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
        let mut position = outside + 1;
        loop {
            let Some(next) = rest.get(position..).and_then(|inside| memchr::memchr2(b'"', b'\\', inside)) else {
                return values;
            };
            position += next + 1;
            if rest[position - 1] == b'"' {
                break;
            }
            position += 1;
        }
        rest = &rest[position..];
    }
}
