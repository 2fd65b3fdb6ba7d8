//! The file that `--record` saves: `{"pleat_recording": 1, "api": "chat", "request": {...}}`.

use bytes::Bytes;

use super::Api;
use super::json::{Json, Object};
use super::splice::{array, without_fields};

/// What a remote tool is reached with.
const TOOL_SECRETS: [&str; 3] = ["authorization", "headers", "server_url"];

impl Api {
    /// Holds only what a replay needs, since a request's other fields can carry credentials.
    pub fn recording(self, request: &Object<'_>) -> Vec<u8> {
        let dialect = self.dialect();
        let cap = dialect.read_options(request).cap.map(|cap| cap.field);
        let names =
            ["model", dialect.history_field()].into_iter().chain(cap).chain(dialect.preamble_fields().iter().copied());
        let fields = names.filter(|name| request.get(name).is_present()).map(|name| {
            let value = if name == "tools" {
                let tools = request.get(name).elements().into_iter().map(|tool| without_fields(tool, &TOOL_SECRETS));
                array(tools.collect::<Vec<_>>().iter().map(Vec::as_slice))
            } else {
                request.get(name).bytes.to_vec()
            };
            [format!("\"{name}\":").into_bytes(), value].concat()
        });
        let head = format!(r#"{{"pleat_recording":1,"api":"{}","request":{{"#, self.name());
        [head.as_bytes(), &fields.collect::<Vec<_>>().join(&b','), b"}}\n"].concat()
    }

    /// The request in a recording, and its API. Any other file is returned as it is.
    pub fn unwrap_recording(file: &Bytes) -> (Bytes, Option<Self>) {
        let fields = Json::new(file).object();
        let api = Self::ALL.into_iter().find(|api| fields.get("api").text() == api.name());
        match fields.get("pleat_recording").count() {
            Some(1) => (file.slice(fields.get("request").span()), api),
            _ => (file.clone(), None),
        }
    }
}
