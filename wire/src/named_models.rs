//! Finds every model that a request could make a provider run: its own, and those of its fallbacks, tools and batches.

use crate::Mount;
use crate::json::{Json, Object};

/// The fields of a request that hold further models or whole requests, singly or in a list.
const NESTING_FIELDS: [&str; 6] = ["models", "fallbacks", "tools", "requests", "params", "session"];
const MAX_NESTING: usize = 4;

/// The model that a call's path names, which overrides the one in the body. `path` is the part after `/v1`.
pub fn in_path(mount: &Mount, path: &str) -> Option<String> {
    let named = || {
        let encoded = match path.strip_prefix("/model/").filter(|_| *mount == Mount::BedrockRoot) {
            Some(rest) => rest.rsplit_once('/')?.0,
            None => path.split_once("/models/")?.1,
        };
        // Only Google's paths put an action after a colon. Elsewhere a colon is part of a fine-tuned model's name.
        let has_action = matches!(mount, Mount::Google { .. }) || path.starts_with("/projects/");
        let encoded = encoded.split(|letter| has_action && letter == ':').next()?;
        Some(percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into_owned())
    };
    mount.model().or_else(named)
}

/// The value of every field that could name the request's own model. Some parsers take the first of two such fields,
/// and some ignore letter case.
pub fn own(request: &Object<'_>) -> Vec<String> {
    let fields = request.fields.iter().filter(|field| field.name.eq_ignore_ascii_case("model"));
    fields.filter(|field| field.value.is_present()).map(|field| field.value.text().into_owned()).collect()
}

pub fn further(request: &Object<'_>) -> Vec<String> {
    let mut models = Vec::new();
    gather(request, 0, &mut models);
    models
}

fn gather(object: &Object<'_>, depth: usize, models: &mut Vec<String>) {
    for field in &object.fields {
        let Some(name) = NESTING_FIELDS.into_iter().find(|name| field.name.eq_ignore_ascii_case(name)) else {
            continue;
        };
        let values: Vec<Json<'_>> = if field.value.is_array() { field.value.elements() } else { vec![field.value] };
        for value in values {
            if value.is_string() && matches!(name, "models" | "fallbacks") {
                models.push(value.text().into_owned());
            } else if depth < MAX_NESTING {
                let inner = value.object();
                models.extend(own(&inner));
                gather(&inner, depth + 1, models);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_names_its_models_and_not_the_arguments_of_its_tools() {
        let body = br#"{"Model": "a", "model": "b", "models": ["c"], "fallbacks": [{"model": "d"}],
            "tools": [{"type": "advisor", "model": "e"}, {"input_schema": {"properties": {"model": {}}}}],
            "requests": [{"params": {"model": "f"}}], "messages": [{"model": "no"}]}"#;
        let request = Json::new(body).object();
        assert_eq!([own(&request), further(&request)].concat(), ["a", "b", "c", "d", "e", "f"]);
    }

    #[test]
    fn a_path_names_its_model_on_every_cloud() {
        let of = |path: &str| {
            let below_v1 = path.strip_prefix("v1/");
            let (mount, rest) = Mount::of(&below_v1.unwrap_or(path).split('/').collect::<Vec<_>>(), below_v1.is_some());
            in_path(&mount, &rest)
        };
        for path in [
            "v1/models/m",
            "v1beta/models/m:embedContent",
            "v1beta/models/m:generateContent",
            "openai/deployments/m/images/generations",
            "model/m/count-tokens",
            "v1/projects/p/locations/l/publishers/google/models/m:predict",
        ] {
            assert_eq!(of(path).as_deref(), Some("m"), "{path}");
        }
        assert_eq!(of("v1/models/ft:a%3Ab").as_deref(), Some("ft:a:b"));
        assert_eq!(of("v1/chat/completions"), None);
    }
}
