//! Points Claude Code at pleat. Claude Code reads a base URL variable for Anthropic or for its cloud, and the `env`
//! table of its settings files overrides the environment.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::clouds::{self, BEDROCK, CANNOT_SIGN, Endpoint, VERTEX};
use super::{ANTHROPIC, Launch, Wiring, WiringContext, folder, no_proxy, read, variable};
use crate::settings_file::Assignment;
use crate::upstream::leads_to;
use pleat_engine::harness_compaction::{CLAUDE_CODE_SMALL_WINDOW, of_claude_code};
use pleat_strategies::Tokens;
use pleat_wire::hints::CLAUDE_CODE_HINTS;

const DIRECT: Endpoint =
    Endpoint { name: "anthropic", variable: "ANTHROPIC_BASE_URL", suffix: "", sign: "api.anthropic.com" };
const OTHER_CLOUDS: [&str; 3] = ["FOUNDRY", "ANTHROPIC_AWS", "MANTLE"];
/// Features that Claude Code turns off when a base URL is set, with the values that turn them on again. Without the
/// first, every MCP tool would be sent on every call.
const LOST_FEATURES: [(&str, &str); 2] =
    [("ENABLE_TOOL_SEARCH", "true"), ("CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING", "1")];
/// The paths of an administrator's settings, which override all others.
const MANAGED: [&str; 2] =
    ["/etc/claude-code/managed-settings.json", "/Library/Application Support/ClaudeCode/managed-settings.json"];
pub(super) const OVERRIDING_VARIABLES: [&str; 7] = [
    "CLAUDE_CONFIG_DIR",
    DIRECT.variable,
    BEDROCK.variable,
    VERTEX.variable,
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLOUD_ML_REGION",
];
pub(super) const RECALL_TOOL: &str = "mcp__pleat__recall";
/// How often the status line refreshes. Even while a session is idle, a usage window can reset or the service can stop.
const STATUS_REFRESH_SECS: u64 = 30;

/// One layer of settings, with the path of its file if the file belongs to the project.
type SettingsLayer = (Value, Option<PathBuf>);

pub(super) fn point(launch: &mut Launch) -> anyhow::Result<()> {
    let given = launch.option(&["--settings"]).pop().map(|(_, value)| value);
    let given = given.map(|value| serde_json::from_str(&value).unwrap_or_else(|_| read_settings(value.as_ref())));
    let files = settings_files(launch)
        .into_iter()
        .map(|(path, is_in_project)| (read_settings(&path), is_in_project.then_some(path)));
    let layers: Vec<SettingsLayer> = given.clone().map(|it| (it, None)).into_iter().chain(files).collect();
    let deciding = |name: &str| layers.iter().find(|(settings, _)| settings["env"][name].is_string());
    let in_settings =
        |name: &str| deciding(name).and_then(|(settings, _)| settings["env"][name].as_str()).map(str::to_owned);
    let setting = |name: &str| in_settings(name).or_else(|| variable(name)).filter(|value| !value.is_empty());

    let all: Vec<&Value> = layers.iter().map(|(settings, _)| settings).collect();
    launch.window = window(&all, variable);

    let (endpoint, usual) = match destination(launch.has_upstream(), &all, setting) {
        Ok(destination) => destination,
        Err(reason) => {
            launch.bypasses.push(reason);
            (DIRECT, ANTHROPIC.to_owned())
        }
    };
    let name = endpoint.variable;
    if let Some((_, Some(path))) = deciding(name).filter(|_| !launch.has_upstream()) {
        anyhow::ensure!(
            obeys_project(launch),
            "{} sets {name}, and you have not told Claude Code to trust this folder, so pleat cannot tell where your key \
             would go; start claude here once, or pass --upstream",
            path.display()
        );
        launch.warnings.push(format!("pleat takes the upstream from {}", path.display()));
    }
    if let Some(path) = managed_file_with(name) {
        launch.bypasses.push(format!("{path} sets {name}"));
    }
    let went_direct = name == DIRECT.variable && setting(name).is_none() && !launch.has_upstream();
    launch.environment.extend(features(went_direct, setting).map(|(feature, value)| (feature, value.to_owned())));
    let base = launch.route(endpoint.name, &setting(name).unwrap_or(usual)) + endpoint.suffix;
    launch.environment.insert(name, base);
    launch.exempt_from_proxies(setting);
    let outranked: Vec<(&str, String)> =
        launch.environment.clone().into_iter().filter(|(name, _)| in_settings(name).is_some()).collect();
    if !outranked.is_empty() {
        let given = given.filter(|it| it.is_object() && (it["env"].is_object() || it["env"].is_null()));
        let mut own = given.clone().unwrap_or(json!({}));
        outranked.into_iter().for_each(|(name, value)| own["env"][name] = value.into());
        // The user's settings can hold a key, so they go into a file. Other users could read them on a command line.
        let argument = match given {
            Some(_) => launch.write_scratch_file(&std::env::temp_dir(), ".json", &own.to_string())?,
            None => own.to_string(),
        };
        launch.add_option(&["--settings"], argument);
    }
    Ok(())
}

pub(super) fn wire(wiring: &mut Wiring, path: &Path) -> anyhow::Result<()> {
    let WiringContext { origin, program, upstream, recalls, adds_status_line, .. } = &wiring.context.clone();
    let (settings, text) = (wiring.settings(path)?, wiring.text(path)?);
    anyhow::ensure!(
        settings.is_null() || serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')).is_ok(),
        "Claude Code ignores {} because it is not strict JSON; remove its comments and trailing commas",
        path.display()
    );
    let in_settings = |name: &str| {
        let value = Some(&settings["env"][name]).filter(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    // When this runs inside Claude Code, the environment holds the variables that pleat itself put into the settings.
    let is_inside_session = variable(DIRECT.variable).is_some_and(|url| leads_to(&url, origin));
    let is_pleat_s = |name: &str| is_inside_session && features(true, |_| None).any(|(feature, _)| feature == name);
    let in_shell = |name: &str| variable(name).filter(|_| !is_pleat_s(name));
    let setting = |name: &str| in_settings(name).or_else(|| in_shell(name)).filter(|value| !value.is_empty());
    anyhow::ensure!(
        !setting("CLAUDE_CODE_USE_BEDROCK").is_some_and(|value| is_on(&value))
            || clouds::is_unsigned(setting)
            || upstream.is_some(),
        "CLAUDE_CODE_USE_BEDROCK is set, and a service has no AWS credentials to sign with; use `pleat run`"
    );
    let (endpoint, usual) = destination(upstream.is_some(), &[&settings], setting).map_err(|reason| {
        anyhow::anyhow!(
            "pleat cannot redirect Claude Code's calls to its cloud: {reason}; change that, or pass --upstream"
        )
    })?;
    if let Some(managed) = managed_file_with(endpoint.variable) {
        anyhow::bail!(
            "{managed} sets {}, which overrides your settings; ask your administrator to change it",
            endpoint.variable
        );
    }
    let url = setting(endpoint.variable).or_else(|| wiring.earlier_upstream(endpoint.name)).unwrap_or(usual);
    let base = wiring.route(endpoint.name, &url)? + endpoint.suffix;
    if in_settings(endpoint.variable).is_none() {
        wiring.outrank(endpoint.name, endpoint.variable);
    }
    let went_direct = wiring.routes.values().all(|url| url.trim_end_matches('/') == ANTHROPIC);
    let mut variables = vec![(endpoint.variable, base)];
    variables.extend(features(went_direct, setting).map(|(feature, value)| (feature, value.to_owned())));
    if no_proxy::interfering(origin, &no_proxy::PROXY_VARIABLES, setting).is_some() {
        variables.extend(
            no_proxy::exemptions(origin, setting)
                .iter()
                .flat_map(|hosts| no_proxy::VARIABLES.map(|it| (it, hosts.clone()))),
        );
    }
    variables.into_iter().for_each(|(name, value)| wiring.edit(path, Assignment::new(&["env", name], value)));
    let proxies = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy"];
    wiring.service_variables.extend(proxies.into_iter().filter_map(|name| Some((name.to_owned(), in_settings(name)?))));

    wiring.lacks_status_line = settings["statusLine"].is_null();
    if *adds_status_line && wiring.lacks_status_line {
        let command = shlex::try_join([program.as_str(), "status"])?;
        let status_line = json!({"type": "command", "command": command, "refreshInterval": STATUS_REFRESH_SECS});
        wiring.edit(path, Assignment::new(&["statusLine"], status_line));
    } else if *adds_status_line {
        wiring.warnings.push(
            "your own status line is kept; to add pleat's figures, have its command pipe its input to `pleat status`"
                .to_owned(),
        );
    }
    if *recalls {
        wiring.edit(
            &std::path::absolute(state_file())?,
            Assignment::new(&["mcpServers", "pleat"], recall_server(program)),
        );
        wiring.edit(path, Assignment::member(&["permissions", "allow"], RECALL_TOOL));
    }
    Ok(())
}

/// The MCP server entry for recall. Without `alwaysLoad`, the model would have to search for the tool first.
pub(super) fn recall_server(program: &str) -> Value {
    json!({"command": program, "args": ["mcp"], "alwaysLoad": true})
}

/// The base URL of the Claude Code that started this process, read from the inherited environment. Returns an empty
/// string if that Claude Code calls its provider directly, and `None` if there is no sign of such a parent.
pub fn base_url_of_parent() -> Option<String> {
    let destination = destination(true, &[], variable);
    let url = destination.ok().and_then(|(endpoint, _)| variable(endpoint.variable));
    url.or(variable("CLAUDECODE").map(|_| String::new()))
}

/// The variables that restore the features which a base URL turns off, and that turn on the hint headers. Variables
/// that the user has set are left alone.
fn features(
    went_direct: bool,
    setting: impl Fn(&str) -> Option<String>,
) -> impl Iterator<Item = (&'static str, &'static str)> {
    let lost = LOST_FEATURES.into_iter().filter(move |_| went_direct);
    lost.chain([(CLAUDE_CODE_HINTS, "1")]).filter(move |(feature, _)| setting(feature).is_none())
}

/// The prompt size at which Claude Code compacts, according to `layers`, in order of precedence, or else to
/// `environment`.
pub(super) fn window(layers: &[&Value], environment: impl Fn(&str) -> Option<String>) -> Option<Tokens> {
    let in_settings = |name: &str| layers.iter().find_map(|settings| settings["env"][name].as_str().map(str::to_owned));
    let setting = |name: &str| in_settings(name).or_else(|| environment(name)).filter(|value| !value.is_empty());
    let in_file = layers.iter().find_map(|settings| settings["autoCompactWindow"].as_u64());
    let chosen = setting("CLAUDE_CODE_AUTO_COMPACT_WINDOW").and_then(|text| text.trim().parse().ok()).or(in_file);
    let small =
        setting("CLAUDE_CODE_DISABLE_1M_CONTEXT").filter(|value| is_on(value)).map(|_| CLAUDE_CODE_SMALL_WINDOW);
    chosen.into_iter().chain(small).filter(|&window| window > 0).min().map(of_claude_code)
}

/// The administrator's file that sets this variable, if one does.
fn managed_file_with(variable: &str) -> Option<&'static str> {
    MANAGED.into_iter().find(|path| read_settings(path.as_ref())["env"][variable].is_string())
}

pub(super) fn user_settings() -> PathBuf {
    folder("CLAUDE_CONFIG_DIR", ".claude").join("settings.json")
}

/// The file that holds the user's MCP servers and trusted folders.
fn state_file() -> PathBuf {
    folder("CLAUDE_CONFIG_DIR", "").join(".claude.json")
}

/// Returns the endpoint that Claude Code will use and its default URL, or the reason why pleat cannot proxy it.
fn destination(
    has_upstream: bool,
    layers: &[&Value],
    setting: impl Fn(&str) -> Option<String>,
) -> Result<(Endpoint, String), String> {
    let switch = |cloud: &str| format!("CLAUDE_CODE_USE_{cloud}");
    let uses = |cloud: &&str| setting(&switch(cloud)).is_some_and(|value| is_on(&value));
    let region =
        |name: &str| setting(name).filter(|region| clouds::is_region(region)).ok_or(format!("{name} names no region"));
    let url = |endpoint: &Endpoint, name: &str, of_region: fn(&str) -> String| match setting(endpoint.variable) {
        None if !has_upstream => region(name).map(|region| of_region(&region)),
        own => Ok(own.unwrap_or_default()),
    };
    if let Some(cloud) = OTHER_CLOUDS.into_iter().find(uses) {
        Err(format!("{} is set", switch(cloud)))
    } else if uses(&"BEDROCK") {
        let has_own_source = layers.iter().any(|settings| settings["awsCredentialExport"].is_string());
        let can_reach = has_upstream || (!has_own_source && clouds::can_reach_bedrock(&setting));
        can_reach.then_some(()).ok_or(format!("Claude Code uses Bedrock, and {CANNOT_SIGN}"))?;
        url(&BEDROCK, "AWS_REGION", clouds::bedrock_url).map(|url| (BEDROCK, url))
    } else if uses(&"VERTEX") {
        let in_settings =
            layers.iter().flat_map(|settings| settings["env"].as_object()).flat_map(|env| env.keys().cloned());
        let mut names = in_settings.chain(std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned()));
        match names.find(|name| name.starts_with("VERTEX_REGION_")).filter(|_| setting(VERTEX.variable).is_none()) {
            Some(name) if !has_upstream => Err(format!("{name} sends one model to a region of its own")),
            _ => url(&VERTEX, "CLOUD_ML_REGION", clouds::vertex_url).map(|url| (VERTEX, url)),
        }
    } else {
        Ok((DIRECT, ANTHROPIC.to_owned()))
    }
}

fn is_on(value: &str) -> bool {
    !matches!(value, "0" | "false")
}

/// The settings files in order of precedence, each with whether it belongs to the project. Claude Code looks for a
/// project's files only in the folder where it starts.
fn settings_files(launch: &Launch) -> Vec<(PathBuf, bool)> {
    let here = std::env::current_dir().unwrap_or_default();
    let user = user_settings();
    let files = [
        ("local", here.join(".claude/settings.local.json")),
        ("project", here.join(".claude/settings.json")),
        ("user", user.clone()),
    ];
    let sources = launch.option(&["--setting-sources"]).pop().map(|(_, list)| list);
    let is_read = |source: &str| sources.as_ref().is_none_or(|list| list.split(',').any(|it| it.trim() == source));
    files.into_iter().filter(|(source, _)| is_read(source)).map(|(_, path)| (path.clone(), path != user)).collect()
}

/// Whether Claude Code will apply the project's settings. It first asks the user to trust the folder, unless it has no
/// terminal.
fn obeys_project(launch: &Launch) -> bool {
    let prints = launch.has_flag(&["-p", "--print"]);
    let state = read_settings(&state_file());
    let is_trusted = |folder: &Path| state["projects"][&*folder.to_string_lossy()]["hasTrustDialogAccepted"] == true;
    prints || !std::io::stdout().is_terminal() || std::env::current_dir().is_ok_and(|it| it.ancestors().any(is_trusted))
}

/// Reads a settings file as Claude Code does, which ignores a file that is not strict JSON.
fn read_settings(path: &Path) -> Value {
    serde_json::from_str(&read(path)).unwrap_or_default()
}
