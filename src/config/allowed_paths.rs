//! The paths that an operator allows a client to call with pleat's key, in addition to the client's own objects.

use http::Method;

use pleat_wire::is_below;

/// A path and everything below it, for one method or for all.
pub struct AllowedPath {
    method: Option<Method>,
    /// The path after `/v1`.
    root: String,
}

impl AllowedPath {
    /// Accepts `/v1/files`, `/files/*` and `GET /v1/files`.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let fix = || "use a path such as \"/v1/files\", or \"GET /v1/files\" for one method".to_owned();
        let (method, path) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [path] => (None, path),
            [method, path] => {
                let methods = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
                (Some(methods.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(method)).ok_or_else(fix)?), path)
            }
            _ => return Err(fix()),
        };
        let root = path.trim_end_matches('*').trim_end_matches('/');
        if !path.starts_with('/') || root.contains(['*', '?']) {
            return Err(fix());
        }
        Ok(Self { method, root: (if is_below(root, "/v1") { &root["/v1".len()..] } else { root }).to_owned() })
    }

    pub(super) fn covers(&self, method: &Method, path: &str) -> bool {
        self.method.as_ref().is_none_or(|only| only == method) && is_below(path, &self.root)
    }
}
