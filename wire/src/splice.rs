//! Edits JSON by replacing spans of its bytes.

use bytes::Bytes;

use crate::json::{Json, Span};

#[derive(Debug, Clone)]
pub struct Splice {
    pub span: Span,
    pub with: Bytes,
}

impl Splice {
    pub fn new(span: Span, with: impl Into<Bytes>) -> Self {
        Self { span, with: with.into() }
    }

    pub fn insert(position: usize, with: impl Into<Bytes>) -> Self {
        Self::new(position..position, with)
    }

    pub fn string(span: Span, text: &str) -> Self {
        Self::new(span, quoted(text))
    }

    /// Sets an object's field to `value`, which is JSON, adding the field if it is missing.
    pub fn set(object: Json<'_>, name: &str, value: &str) -> Self {
        let fields = object.object();
        match fields.get(name) {
            old if !old.bytes.is_empty() => Self::new(old.span(), value.to_owned()),
            _ => Self::append(object.span(), fields.fields.is_empty(), name, value),
        }
    }

    /// Adds a field to the object at `object`, without reading it.
    pub fn append(object: Span, is_empty: bool, name: &str, value: &str) -> Self {
        Self::insert(object.end.saturating_sub(1), format!("{}\"{name}\":{value}", if is_empty { "" } else { "," }))
    }

    /// Applies the splices, and returns the result as pieces that share the memory of `original`. A splice that
    /// overlaps an earlier one is skipped.
    pub fn pieces(original: &Bytes, mut splices: Vec<Self>) -> Vec<Bytes> {
        splices.sort_by_key(|splice| splice.span.start);
        let mut pieces = Vec::with_capacity(splices.len() * 2 + 1);
        let mut position = 0;
        for Self { span, with } in splices {
            if position <= span.start && span.end <= original.len() {
                pieces.extend([original.slice(position..span.start), with]);
                position = span.end;
            }
        }
        pieces.push(original.slice(position..));
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }

    pub fn apply(original: &Bytes, splices: Vec<Self>) -> Bytes {
        if splices.is_empty() { original.clone() } else { Self::pieces(original, splices).concat().into() }
    }
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn array<'a>(elements: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    [b"[", elements.into_iter().collect::<Vec<_>>().join(&b',').as_slice(), b"]"].concat()
}

pub fn without_fields(object: Json<'_>, names: &[&str]) -> Vec<u8> {
    let kept = object.object().fields.into_iter().filter(|field| !names.contains(&&*field.name));
    let kept: Vec<Vec<u8>> = kept.map(|field| [field.key.bytes, b":", field.value.bytes].concat()).collect();
    [b"{", kept.join(&b',').as_slice(), b"}"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spliced(json: &'static str, splices: impl Fn(Json<'_>) -> Vec<Splice>) -> Bytes {
        Splice::apply(&json.into(), splices(Json::new(json.as_bytes())))
    }

    #[test]
    fn setting_a_field_changes_no_other_byte() {
        let set = |object: Json<'_>| vec![Splice::set(object, "a", "1")];
        assert_eq!(spliced("{}", set), r#"{"a":1}"#);
        assert_eq!(spliced(r#"{ "b" : 1.50 }"#, set), r#"{ "b" : 1.50 ,"a":1}"#);
        assert_eq!(spliced(r#"{"a": null, "b": 2}"#, set), r#"{"a": 1, "b": 2}"#);
    }

    #[test]
    fn a_splice_that_overlaps_or_lies_outside_is_skipped() {
        let splices = |_: Json<'_>| vec![Splice::new(3..5, "y"), Splice::new(1..4, "x"), Splice::new(6..99, "z")];
        assert_eq!(spliced("[1,2,3]", splices), "[x,3]");
    }
}
