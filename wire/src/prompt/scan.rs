//! Parses the top level of a request and locates its items, skipping those that are already known.

use std::sync::Arc;

use bytes::Bytes;
use pleat_strategies::Role;

use super::fingerprint::{Fingerprint, spell};
use super::view::{KnownPrefix, LITTLE_DECODING, object};
use crate::cache::LargeValues;
use crate::content::known_role;
use crate::json::{Cursor, Span, SyntaxError, count_values};
use crate::{Api, Options};

/// A request beyond these limits is forwarded unread, because tiny values take far more memory decoded than on the
/// wire.
const MAX_ITEMS: usize = 200_000;
const MAX_VALUES: usize = 2_000_000;
const SAMPLE_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("{0}")]
    NotJson(#[from] SyntaxError),
    #[error("expected a field `{0}` with a list of objects")]
    NoHistory(&'static str),
    #[error("it has more than {MAX_ITEMS} items or {MAX_VALUES} JSON values")]
    TooComplex,
}

impl Unreadable {
    pub fn is_about_fields(&self) -> bool {
        matches!(self, Self::NoHistory(_))
    }
}

/// A request whose top level has been parsed. That reveals its model, which decides how it is counted.
pub struct Scan {
    pub api: Api,
    pub options: Options,
    pub(super) body: Bytes,
    pub(super) fields: Vec<(Span, Span)>,
    pub(super) history: ScannedHistory,
}

#[derive(Default)]
pub(super) struct ScannedHistory {
    /// The leading items that have a system role.
    pub system: Vec<Span>,
    /// The offset of the first item after those.
    pub start: usize,
    pub earlier: Option<EarlierHistory>,
    /// The items that follow the system items and the shared ones.
    pub new: Vec<Span>,
    /// A key for each checkpoint, with its offset from `start`.
    pub keys: Vec<(usize, u64)>,
}

/// A remembered history with which this one shares a prefix.
pub(super) struct EarlierHistory {
    pub fingerprint: Arc<Fingerprint>,
    pub key: u64,
    /// How many entries the two share.
    pub shared: usize,
}

/// The inputs to a scan.
pub(super) struct Scanner<'a> {
    pub api: Api,
    pub seed: u64,
    pub remembered: &'a LargeValues<u64, Arc<Fingerprint>>,
    pub known: Option<&'a KnownPrefix>,
    /// The scan gives up if more than this many bytes are new.
    pub max_new_bytes: usize,
}

impl Scan {
    pub fn body_bytes(&self) -> usize {
        self.body.len()
    }

    /// Whether [`Memo::read`](super::Memo::read) has a lot to decode.
    pub fn is_slow_to_read(&self) -> bool {
        let ScannedHistory { earlier, new, .. } = &self.history;
        (if earlier.is_some() { new.iter().map(Span::len).sum() } else { self.body.len() }) > LITTLE_DECODING
    }
}

impl Scanner<'_> {
    pub fn scan(&self, body: Bytes) -> Result<Option<Scan>, Unreadable> {
        let api = self.api;
        let history_field = api.profile().history_field;
        // Entries keep their offsets in 32 bits.
        if has_too_many_values(&body) || u32::try_from(body.len()).is_err() {
            return Err(Unreadable::TooComplex);
        }
        let mut cursor = Cursor::new(&body, if body.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 });
        let mut fields = Vec::new();
        let mut history = None;
        cursor.expect(b'{', "a JSON object")?;
        let mut more = cursor.peek() != Some(b'}');
        while more {
            let key = cursor.key()?;
            let first = cursor.peek();
            let start = cursor.position;
            if key.text() == history_field && first == Some(b'[') {
                let Some(scanned) = self.scan_history(&body, &mut cursor)? else { return Ok(None) };
                history = Some(scanned);
            } else if let value = cursor.value()?
                && key.text() == history_field
            {
                let is_prompt = value.is_string() && api.profile().takes_bare_prompt;
                history =
                    is_prompt.then(|| ScannedHistory { start, new: vec![value.span()], ..ScannedHistory::default() });
            }
            fields.push((key.span(), start..cursor.position));
            more = cursor.eat(b',');
        }
        cursor.expect(b'}', "a comma or a closing brace")?;
        if cursor.peek().is_some() {
            return Err(cursor.error("the end of the request").into());
        }
        let options = api.dialect().read_options(&object(&body, &fields));
        let history = history.or_else(|| options.server_holds_history().then(ScannedHistory::default));
        Ok(Some(Scan { api, options, fields, history: history.ok_or(Unreadable::NoHistory(history_field))?, body }))
    }

    /// Moves the cursor from the history's opening bracket past its closing one.
    fn scan_history(&self, body: &[u8], cursor: &mut Cursor<'_>) -> Result<Option<ScannedHistory>, Unreadable> {
        let mut history = ScannedHistory::default();
        cursor.eat(b'[');
        let mut more = cursor.peek() != Some(b']');
        while more && history.system.len() < MAX_ITEMS && has_system_role(Cursor::new(body, cursor.position)) {
            let element = Cursor::new(body, cursor.position).value()?;
            if self.api.dialect().joins_next(element) {
                break;
            }
            history.system.push(element.span());
            cursor.position = element.span().end;
            more = cursor.eat(b',');
        }
        cursor.peek();
        history.start = cursor.position;
        if more {
            let rest = body.get(history.start..).unwrap_or_default();
            history.keys = self.keys(rest);
            if let Some((earlier, end)) = self.find_earlier(&history.keys, rest) {
                cursor.position += end;
                more = cursor.eat(b',');
                history.earlier = Some(earlier);
            }
        }
        if body.len().saturating_sub(cursor.position) > self.max_new_bytes {
            return Ok(None);
        }

        let known = history.system.len() + history.earlier.as_ref().map_or(0, |earlier| earlier.shared);
        let mut is_open = false;
        while more {
            let element = cursor.value()?;
            match history.new.last_mut() {
                _ if !element.is_object() => return Err(Unreadable::NoHistory(self.api.profile().history_field)),
                Some(item) if is_open => item.end = element.span().end,
                _ => history.new.push(element.span()),
            }
            if known + history.new.len() > MAX_ITEMS {
                return Err(Unreadable::TooComplex);
            }
            is_open = self.api.dialect().joins_next(element);
            more = cursor.eat(b',');
        }
        cursor.expect(b']', "a comma or a closing bracket")?;
        Ok(Some(history))
    }

    /// Finds the remembered history that shares entries with this one, and the offset at which they end.
    fn find_earlier(&self, keys: &[(usize, u64)], history: &[u8]) -> Option<(EarlierHistory, usize)> {
        let (fingerprint, key) = keys.iter().rev().find_map(|&(_, key)| Some((self.remembered.get(&key)?, key)))?;
        let is_known = self.known.is_some_and(|known| Arc::ptr_eq(&known.0, &fingerprint));
        let (shared, end) =
            if is_known { fingerprint.shared_whole() } else { fingerprint.shared_with(history, self.seed) };
        (shared > 0).then_some((EarlierHistory { fingerprint, key, shared }, end))
    }

    /// Computes keys that sample the history at checkpoints, each further from the one before. A history is remembered
    /// under one of its last keys, so a longer version finds it within a few tries from its own last key.
    fn keys(&self, history: &[u8]) -> Vec<(usize, u64)> {
        let offsets = std::iter::successors(Some(SAMPLE_BYTES), |offset| Some(offset + (offset / 8).max(SAMPLE_BYTES)));
        let mut key = self.seed ^ self.api as u64;
        let sample = |offset: usize| {
            key = spell(key, history.get(offset - SAMPLE_BYTES..offset)?);
            Some((offset, key))
        };
        offsets.map_while(sample).collect()
    }
}

/// Whether the object at the cursor has a system role. It is read only as far as that field.
fn has_system_role(mut cursor: Cursor<'_>) -> bool {
    let mut more = cursor.eat(b'{');
    while more && let (Ok(key), Ok(value)) = (cursor.key(), cursor.value()) {
        if key.text() == "role" {
            return known_role(&value.text()) == Some(Role::System);
        }
        more = cursor.eat(b',');
    }
    false
}

pub fn has_too_many_values(body: &[u8]) -> bool {
    may_have_too_many_values(body) && count_values(body) > MAX_VALUES
}

/// Each value takes at least two bytes, so a shorter body needs no counting.
pub(super) fn may_have_too_many_values(body: &[u8]) -> bool {
    body.len() > 2 * MAX_VALUES
}
