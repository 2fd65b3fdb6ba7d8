//! Tracks the history of one lane of a socket. It expands a frame into the request that the client would have sent over
//! HTTP, and reduces pleat's outgoing request to the smallest frame.

use bytes::{Bytes, BytesMut};
use serde_json::json;

use super::client_frame::PLEAT_HEADERS;
use super::{CreateFrame, ServerFrame};
use crate::json::{Json, Span};
use crate::prompt::{KnownPrefix, Prompt};
use crate::splice::{quoted, without_fields};
use crate::{Splice, label};

/// The history comes first in a body, so that the next body can be built by appending to this one.
const OPENING: &[u8] = br#"{"stream":true,"input":["#;

#[derive(Default)]
pub struct SocketHistory {
    /// The client's history up to the last response.
    known: Option<KnownHistory>,
    /// The body before that one. By the next request its buffer is free to reuse, and already holds most of that
    /// request.
    spare: Option<RequestBody>,
    /// The history that the provider holds under that response's id, excluding the response's output.
    held: Option<SentHistory>,
    /// Whether the provider has input that pleat lacks. Requests are then forwarded unchanged until one carries a whole
    /// history.
    is_lost: bool,
    open: Option<OpenRequest>,
    /// The id and the model of the last response, whether or not it was tracked.
    last: (String, String),
    /// The id of the last response that was announced, and whether its completing frame has arrived.
    announced: Option<(String, bool)>,
}

/// The request names a response that neither pleat nor the provider holds.
#[derive(Debug)]
pub struct UnknownHistory;

#[derive(Clone)]
struct RequestBody {
    bytes: Bytes,
    /// The offset at which the last item ends.
    end: usize,
}

struct KnownHistory {
    response: String,
    body: RequestBody,
    /// The response's items, separated by commas.
    output: Vec<u8>,
    prefix: Option<KnownPrefix>,
}

struct SentHistory {
    /// The items, separated by commas.
    items: Bytes,
    /// Whether the items are exactly the client's.
    is_unedited: bool,
}

struct OpenRequest {
    create: CreateFrame,
    /// The expanded body, or `None` if the request is not tracked.
    body: Option<RequestBody>,
    prefix: Option<KnownPrefix>,
    sent: Option<SentHistory>,
    output: Vec<Bytes>,
}

impl SocketHistory {
    /// Starts a request. Returns its expanded body, and the prefix that it is known to start with. `has_unseen_input`
    /// says that the client has sent input in other frames since its last request.
    pub fn begin(
        &mut self,
        create: CreateFrame,
        has_unseen_input: bool,
    ) -> Result<(Bytes, Option<KnownPrefix>), UnknownHistory> {
        self.is_lost = has_unseen_input || (self.is_lost && create.previous.is_some());
        let may_follow = create.can_be_followed && create.lane.is_none() && !self.is_lost;
        let known = self.known.as_ref().filter(|known| may_follow && Some(&known.response) == create.previous.as_ref());
        let body = match (known, &create.previous) {
            (Some(known), _) => Some(known.continued(self.spare.take(), &create)),
            (None, None) if may_follow => Some(RequestBody::new(OPENING.into(), &[&create.items], &create.settings)),
            (None, Some(_)) if may_follow && !create.is_stored => return Err(UnknownHistory),
            (None, _) => None,
        };
        let bytes = body.as_ref().map_or_else(|| create.frame.clone(), |body| body.bytes.clone());
        let prefix = known.and_then(|known| known.prefix.clone());
        self.open = Some(OpenRequest { create, body, prefix: None, sent: None, output: Vec::new() });
        Ok((bytes, prefix))
    }

    /// A stand-in body for a response that the provider starts by itself. `response` is that response, if it has begun.
    pub fn body_of_successor(&self, response: Json<'_>) -> Bytes {
        let (previous, model) = &self.last;
        let model = Some(response.get("model").text()).filter(|own| !own.is_empty()).unwrap_or(model.into());
        let mut body = json!({"model": model, "previous_response_id": previous, "stream": true, "input": []});
        body["store"] = response.get("store").is_true().into();
        body.to_string().into()
    }

    /// Stops tracking, because the provider has started a response from input that pleat has not seen.
    pub fn lose_track(&mut self) {
        let (last, announced) = (std::mem::take(&mut self.last), self.announced.take());
        *self = Self { is_lost: true, last, announced, ..Self::default() };
    }

    /// Frees the memory of the history, which the client then has to send again.
    pub fn forget(&mut self) {
        (self.known, self.spare, self.held) = (None, None, None);
    }

    pub fn is_following(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.body.is_some())
    }

    pub fn memory_bytes(&self) -> usize {
        let known = self.known.iter().map(|known| known.body.bytes.len() + known.output.len());
        let held = self.held.iter().filter(|held| !held.is_unedited).map(|held| held.items.len());
        known.chain(held).chain(self.spare.iter().map(|spare| spare.bytes.len())).sum()
    }

    /// Builds the frame that makes the provider answer the body in `pieces`, which is `None` if pleat has not changed
    /// the request. `prompts` are the request as received and as it will be sent, if pleat could read it.
    /// `pleat_headers` is a JSON object, for an upstream that is another pleat.
    pub fn frame(
        &mut self,
        pieces: Option<&[Bytes]>,
        prompts: Option<(&Prompt, &Prompt)>,
        pleat_headers: Option<&str>,
    ) -> Bytes {
        let frame = self.smallest_frame(pieces, prompts).unwrap_or_default();
        let addition = pleat_headers.map(|it| Splice::append(Json::new(&frame).span(), false, PLEAT_HEADERS, it));
        Splice::apply(&frame, addition.into_iter().collect())
    }

    /// Processes a frame of the response to the open request.
    pub fn observe(&mut self, frame: &ServerFrame<'_>) {
        match frame {
            ServerFrame::Created(response) => {
                let response = response.object();
                self.last = (label(&response.get("id").text()), label(&response.get("model").text()));
                self.announced = Some((self.last.0.clone(), false)).filter(|(id, _)| !id.is_empty());
            }
            ServerFrame::Item(item) if self.is_following() => {
                self.open.iter_mut().for_each(|open| open.output.push(Bytes::copy_from_slice(item.bytes)));
            }
            ServerFrame::Ended(response) => {
                self.announced.iter_mut().for_each(|(_, is_complete)| *is_complete = true);
                self.end(*response);
            }
            // The provider drops the history that it held. The client may still continue from it, so pleat keeps its
            // own copy.
            ServerFrame::Failed { .. } => {
                self.held = None;
                self.open.iter_mut().for_each(|open| open.output.clear());
            }
            _ => {}
        }
    }

    /// Whether this frame, which arrived between two responses, ends the last one a second time. OpenAI follows an
    /// error with `response.failed`.
    pub fn is_second_end(&self, frame: &ServerFrame<'_>) -> bool {
        self.announced.as_ref().is_some_and(|(id, is_complete)| match frame {
            ServerFrame::Failed { response, .. } => label(&response.get("id").text()) == *id,
            ServerFrame::Ended(response) => *is_complete && label(&response.get("id").text()) == *id,
            _ => false,
        })
    }

    /// Forgets the open request, whatever its outcome.
    pub fn close_request(&mut self) {
        self.open = None;
    }

    fn smallest_frame(&mut self, pieces: Option<&[Bytes]>, prompts: Option<(&Prompt, &Prompt)>) -> Option<Bytes> {
        let open = self.open.as_mut()?;
        let create = &open.create;
        let (Some(body), Some((received, sent))) = (&open.body, prompts) else {
            open.body = None;
            return Some(pieces.map_or_else(|| create.frame.clone(), |pieces| pieces.concat().into()));
        };
        let is_unedited = std::ptr::eq(received, sent);
        let history: Span = sent.object().get("input").span();
        let items = sent.body.slice(history.start + 1..history.end - 1);
        let continued = self.known.as_ref().zip(self.held.as_ref()).filter(|_| create.previous.is_some());
        let new_items = continued.and_then(|(known, held)| match held.is_unedited && is_unedited {
            true => Some(&create.items[..]),
            false => after(after(&items, &held.items)?, &known.output),
        });
        let is_unchanged =
            pieces.is_none() && (create.previous.is_none() || continued.is_some_and(|(_, held)| held.is_unedited));
        let frame = if is_unchanged {
            create.frame.clone()
        } else {
            // Only the fields after the history differ between `sent` and the pieces.
            let rest = pieces.map_or_else(|| body.bytes.slice(history.end..), |pieces| from(pieces, history.end));
            let previous = new_items
                .and(create.previous.as_deref())
                .map(|id| format!(r#","previous_response_id":{}"#, quoted(id)));
            let (envelope, previous) = (create.envelope.get(1..)?, previous.unwrap_or_default());
            let items = new_items.unwrap_or(&items);
            [b"{", envelope, previous.as_bytes(), br#","input":["#, items, b"]", &rest].concat().into()
        };
        (open.prefix, open.sent) = (received.as_prefix(), Some(SentHistory { items, is_unedited }));
        Some(frame)
    }

    fn end(&mut self, response: Json<'_>) {
        let response = response.object();
        let id = label(&response.get("id").text());
        if !id.is_empty() {
            self.last.0 = id;
        }
        let Some(OpenRequest { create, body: Some(body), prefix, sent, output }) = self.open.take() else {
            return self.lose_track();
        };
        // Some servers leave the output out of the last event, and others send no events for single items.
        let listed = response.get("output").elements();
        let items = if listed.len() > output.len() { listed } else { output.iter().map(|it| Json::new(it)).collect() };
        let output = repeatable(&items, create.is_stored).join(&b',');
        let earlier = self.known.replace(KnownHistory { response: self.last.0.clone(), body, output, prefix });
        self.spare = earlier.map(|earlier| earlier.body).filter(|_| create.previous.is_some());
        self.held = sent;
    }
}

impl KnownHistory {
    fn continued(&self, spare: Option<RequestBody>, create: &CreateFrame) -> RequestBody {
        let history = &self.body.bytes[..self.body.end];
        let length = history.len() + self.output.len() + create.frame.len();
        let reused = spare.and_then(|RequestBody { bytes, end }| {
            let mut buffer = bytes.try_into_mut().ok().filter(|buffer| buffer.capacity() >= length)?;
            buffer.truncate(end);
            Some(buffer)
        });
        let mut buffer = reused.unwrap_or_else(|| BytesMut::with_capacity(length + length / 8));
        buffer.extend_from_slice(&history[buffer.len()..]);
        RequestBody::new(buffer, &[&self.output, &create.items], &create.settings)
    }
}

impl RequestBody {
    /// Appends runs of items to a buffer that ends inside the history, and closes the body.
    fn new(mut buffer: BytesMut, runs: &[&[u8]], settings: &[u8]) -> Self {
        for run in runs.iter().filter(|run| !run.is_empty()) {
            let comma: &[u8] = if buffer.len() > OPENING.len() { b"," } else { b"" };
            [comma, run].into_iter().for_each(|bytes| buffer.extend_from_slice(bytes));
        }
        let end = buffer.len();
        [b"]", settings, b"}"].into_iter().for_each(|bytes| buffer.extend_from_slice(bytes));
        Self { bytes: buffer.freeze(), end }
    }
}

/// The rest of `items`, if they begin with `start`.
fn after<'a>(items: &'a [u8], start: &[u8]) -> Option<&'a [u8]> {
    let rest = items.strip_prefix(start)?.trim_ascii_start();
    Some(rest.strip_prefix(b",").unwrap_or(rest))
}

/// The bytes of the pieces from this offset on.
fn from(pieces: &[Bytes], mut offset: usize) -> Bytes {
    let mut rest = Vec::new();
    for piece in pieces {
        rest.extend_from_slice(piece.get(offset..).unwrap_or_default());
        offset = offset.saturating_sub(piece.len());
    }
    rest.into()
}

/// The items of an output, in a form that the provider accepts as input. Reasoning that is neither stored nor encrypted
/// exists only in the socket, and an item with an id may not be sent without its reasoning.
fn repeatable(items: &[Json<'_>], is_stored: bool) -> Vec<Vec<u8>> {
    let is_temporary = |item: &Json<'_>| {
        let item = item.object();
        !is_stored && item.get("type").text() == "reasoning" && !item.get("encrypted_content").is_present()
    };
    if items.iter().any(is_temporary) {
        items.iter().filter(|item| !is_temporary(item)).map(|item| without_fields(*item, &["id"])).collect()
    } else {
        items.iter().map(|item| item.bytes.to_vec()).collect()
    }
}
