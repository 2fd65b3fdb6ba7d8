//! The file that `--record` saves: `{"pleat_recording": 1, "api": "chat", "request": {...}}`.

use bytes::Bytes;

use crate::Api;
use crate::json::{Json, Object};
use crate::splice::{array, without_fields};

/// The fields of a remote tool that can hold credentials.
const TOOL_SECRETS: [&str; 3] = ["authorization", "headers", "server_url"];

impl Api {
    /// The bytes that close a recording after its history.
    pub const RECORDING_END: &[u8] = b"}}\n";

    /// The start of a recording, up to the history's value, which comes last so that it can grow in place. Only the
    /// fields that a replay needs are included, because the others can carry credentials. The `model` may come from the
    /// path.
    pub fn recording_head(self, request: &Object<'_>, model: &str) -> Vec<u8> {
        let dialect = self.dialect();
        let cap = dialect.read_options(request).cap.map(|cap| cap.field);
        let names = cap.into_iter().chain(dialect.profile().preamble_fields.iter().copied());
        let fields = names.filter(|name| request.get(name).is_present()).map(|name| {
            let value = if name == "tools" {
                let tools = request.get(name).elements().into_iter().map(|tool| without_fields(tool, &TOOL_SECRETS));
                array(tools.collect::<Vec<_>>().iter().map(Vec::as_slice))
            } else {
                request.get(name).bytes.to_vec()
            };
            [format!("\"{name}\":").into_bytes(), value, b",".to_vec()].concat()
        });
        let model = serde_json::Value::from(model);
        let head = format!(r#"{{"pleat_recording":1,"api":"{}","request":{{"model":{model},"#, self.name());
        let history = format!("\"{}\":", dialect.profile().history_field);
        [head.into_bytes()].into_iter().chain(fields).chain([history.into_bytes()]).flatten().collect()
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
