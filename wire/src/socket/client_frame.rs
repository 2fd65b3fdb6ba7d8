//! Parses the frames that a client sends on a socket.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::hints::CODEX_TURN_METADATA;
use crate::json::{Field, Json};
use crate::prompt::has_too_many_values;
use crate::splice::without_fields;
use crate::{Api, label};

/// The field in which one pleat passes another the headers that it would have sent with an HTTP request.
pub(super) const PLEAT_HEADERS: &str = "pleat_headers";
/// These fields belong to the transport, and not to the request.
const ENVELOPE: [&str; 4] = ["type", "stream", "stream_id", "generate"];

pub enum ClientFrame {
    Create(Box<CreateFrame>),
    /// Input for the running response, after which the provider may start another response by itself.
    Steer,
    /// An upload of content for a later request, which the provider gives out only once.
    Upload,
    /// A frame with too many JSON values to parse.
    TooComplex,
    Other,
}

/// A parsed `response.create` frame.
pub struct CreateFrame {
    /// The frame as it may be sent to the provider, without pleat's own field.
    pub frame: Bytes,
    /// The request's lane. Requests in different lanes run concurrently on one socket.
    pub lane: Option<String>,
    /// The headers that would have come with this request alone.
    pub headers: HeaderMap,
    /// Whether the request only warms up the provider, and wants no output.
    pub is_warm_up: bool,
    pub is_from_pleat: bool,
    pub(super) previous: Option<String>,
    pub(super) is_stored: bool,
    /// Whether pleat can track the request's history: it is well-formed and names no stored conversation.
    pub(super) can_be_followed: bool,
    /// The input items, separated by commas.
    pub(super) items: Bytes,
    /// The transport's fields, each preceded by a comma. `settings` likewise holds all other fields except the history.
    pub(super) envelope: Vec<u8>,
    pub(super) settings: Vec<u8>,
}

impl ClientFrame {
    pub fn read(frame: &Bytes) -> Self {
        if has_too_many_values(frame) {
            return Self::TooComplex;
        }
        let object = Json::new(frame).object();
        match &*object.get("type").text() {
            "response.create" => {}
            kind if kind.contains("buffer") => return Self::Upload,
            _ if object.get("input").is_present() => return Self::Steer,
            _ => return Self::Other,
        }
        let input = object.get("input");
        let items = match input.bytes {
            [b'[', items @ .., b']'] => frame.slice_ref(items.trim_ascii()),
            _ if input.is_string() => Api::Responses.dialect().user_turn(&input.text()),
            _ => Bytes::new(),
        };
        let is_from_pleat = object.get(PLEAT_HEADERS).is_present();
        let header = |(field, name): (&str, &'static str)| {
            Some((HeaderName::from_static(name), HeaderValue::try_from(&*object.get(field).get(name).text()).ok()?))
        };
        let carried = [(PLEAT_HEADERS, "x-pleat-trigger"), ("client_metadata", CODEX_TURN_METADATA)];
        let headers = carried.into_iter().filter_map(header).filter(|(_, value)| !value.is_empty()).collect();
        let joined = |is_wanted: &dyn Fn(&str) -> bool| {
            let fields = object.fields.iter().filter(|field| is_wanted(&field.name));
            fields
                .flat_map(|Field { key, value, .. }| [b",", key.bytes, b":", value.bytes])
                .collect::<Vec<_>>()
                .concat()
        };
        let text = |name: &str| Some(object.get(name)).filter(|value| value.is_present()).map(|it| label(&it.text()));
        let is_well_formed = (input.is_array() || input.is_string() || !input.is_present())
            && object.fields.last().is_some_and(|last| frame[last.value.span().end..].trim_ascii() == b"}");
        Self::Create(Box::new(CreateFrame {
            frame: if is_from_pleat {
                without_fields(Json::new(frame), &[PLEAT_HEADERS]).into()
            } else {
                frame.clone()
            },
            lane: text("stream_id"),
            headers,
            is_warm_up: object.get("generate").bytes == b"false",
            is_from_pleat,
            previous: text("previous_response_id"),
            is_stored: object.get("store").bytes != b"false",
            can_be_followed: is_well_formed && !object.get("conversation").is_present(),
            items,
            envelope: joined(&|name| ENVELOPE.contains(&name)),
            settings: joined(&|name| {
                !ENVELOPE.contains(&name) && !["input", "previous_response_id", PLEAT_HEADERS].contains(&name)
            }),
        }))
    }
}
