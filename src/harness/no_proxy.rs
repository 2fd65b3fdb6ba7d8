//! Exempts a harness's calls to pleat from the user's HTTP proxy, which cannot reach pleat and should not see them.

/// The variables that name an HTTP proxy. Some harnesses send even plain HTTP through `HTTPS_PROXY`.
pub(super) const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "npm_config_proxy"];
pub(super) const VARIABLES: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// The value for `NO_PROXY`: the user's exemptions, loopback and the host of `origin`. Returns `None` if no proxy is
/// set. `setting` looks up a variable as the harness would.
pub(super) fn exemptions(origin: &str, setting: impl Fn(&str) -> Option<String>) -> Option<String> {
    PROXY_VARIABLES.into_iter().find_map(|name| setting(name).or_else(|| setting(&name.to_ascii_uppercase())))?;
    let lists: Vec<String> = VARIABLES.into_iter().filter_map(&setting).collect();
    let origin = reqwest::Url::parse(origin).ok()?;
    let own = ["127.0.0.1", "localhost", origin.host_str()?.trim_matches(['[', ']'])];
    let mut hosts = Vec::new();
    for host in lists.iter().flat_map(|list| list.split([',', ' '])).chain(own) {
        if !host.is_empty() && !hosts.contains(&host) {
            hosts.push(host);
        }
    }
    // A star matches every host only when it is the whole value.
    Some(if hosts.contains(&"*") { "*".to_owned() } else { hosts.join(",") })
}

/// Returns the first of these proxy variables that would intercept calls to `origin`. None does if every `NO_PROXY`
/// list exempts its host.
pub(super) fn interfering(origin: &str, names: &[&str], setting: impl Fn(&str) -> Option<String>) -> Option<String> {
    let mut spellings = names.iter().flat_map(|name| [name.to_ascii_uppercase(), (*name).to_owned()]);
    let name = spellings.find(|name| setting(name).is_some())?;
    let origin = reqwest::Url::parse(origin).ok()?;
    let host = origin.host_str()?.trim_matches(['[', ']']);
    let lists: Vec<String> = VARIABLES.into_iter().filter_map(&setting).collect();
    let exempts = |list: &String| list.trim() == "*" || list.split([',', ' ']).any(|entry| entry == host);
    (lists.is_empty() || !lists.iter().all(exempts)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_s_exemptions_stay_and_pleat_s_are_added() {
        let cases = [
            ("NO_PROXY=corp", None),
            ("HTTPS_PROXY=p", Some("127.0.0.1,localhost,::1")),
            ("all_proxy=p;no_proxy=a, localhost;NO_PROXY=b", Some("a,localhost,b,127.0.0.1,::1")),
            ("http_proxy=p;NO_PROXY=*", Some("*")),
        ];
        for (variables, expected) in cases {
            let setting = |name: &str| {
                variables.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            assert_eq!(exemptions("http://[::1]:8787", setting).as_deref(), expected, "{variables}");
        }
    }
}
