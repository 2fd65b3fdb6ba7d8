//! What a path is for. The model, and whether the reply streams, are in the body in each of these APIs.

use super::Api;

/// The paths below `/v1` that carry a prompt.
#[derive(Debug, Clone, Copy)]
pub enum Route {
    Model(Api),
    Count(Api),
    /// The provider summarises the history, and bills for it.
    ServerCompaction(Api),
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        match path {
            "/messages/count_tokens" => Some(Self::Count(Api::Messages)),
            "/responses/input_tokens" => Some(Self::Count(Api::Responses)),
            "/responses/compact" => Some(Self::ServerCompaction(Api::Responses)),
            _ => Api::ALL.into_iter().find(|api| api.dialect().path() == path).map(Self::Model),
        }
    }
}
