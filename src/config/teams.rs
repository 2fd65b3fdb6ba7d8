//! Teams, and the rules that a team or a client's table sets: limits, models and upstreams.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use pleat_wire::listing::bare_model_name;
use pleat_wire::prices::Money;
use regex::{RegexSet, RegexSetBuilder};

use super::file::File;

/// Spending limits. `None` means unlimited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub daily: Option<Money>,
    pub monthly: Option<Money>,
    pub session: Option<Money>,
}

/// What one client may do according to one table of the settings. A list that is `None` allows everything.
#[derive(Clone, Default)]
pub struct Rules {
    pub limits: Limits,
    pub models: Option<NameList>,
    pub upstreams: Option<NameList>,
}

/// A list of names that match in any letter case, with `*` as a wildcard.
#[derive(Clone)]
pub struct NameList {
    pub patterns: Vec<String>,
    matcher: RegexSet,
}

pub struct TeamTable {
    /// The limits that the members share.
    pub shared: Limits,
    pub of_each_member: Rules,
}

impl Limits {
    pub(super) fn in_usd(daily: Option<f64>, monthly: Option<f64>, session: Option<f64>) -> Self {
        let [daily, monthly, session] = [daily, monthly, session].map(|usd| usd.map(Money::from_usd));
        Self { daily, monthly, session }
    }

    pub fn is_any_set(self) -> bool {
        self != Self::default()
    }

    /// The lower of the two limits for each period.
    pub(super) fn within(self, other: Self) -> Self {
        let lower = |one: Option<Money>, other| one.into_iter().chain(other).min();
        Self {
            daily: lower(self.daily, other.daily),
            monthly: lower(self.monthly, other.monthly),
            session: lower(self.session, other.session),
        }
    }
}

impl Rules {
    pub(super) fn new(limits: Limits, models: Option<&[String]>, upstreams: Option<&[String]>) -> anyhow::Result<Self> {
        let models = models.map(|names| NameList::new(names, bare_model_name)).transpose().context("`models`")?;
        let upstreams =
            upstreams.map(|names| NameList::new(names, str::to_owned)).transpose().context("`upstreams`")?;
        Ok(Self { limits, models, upstreams })
    }

    pub fn allows_model(&self, name: &str) -> bool {
        self.models.as_ref().is_none_or(|list| list.matcher.is_match(&bare_model_name(name)))
    }

    pub fn allows_upstream(&self, name: &str) -> bool {
        self.upstreams.as_ref().is_none_or(|list| list.matcher.is_match(name))
    }

    /// Checks that each pattern matches an upstream. A typo would lock clients out, and only they would notice.
    pub(super) fn check_upstreams(&self, known: &[&str]) -> anyhow::Result<()> {
        let Some(list) = &self.upstreams else { return Ok(()) };
        for (index, pattern) in list.patterns.iter().enumerate() {
            ensure!(
                known.iter().any(|name| list.matcher.matches(name).matched(index)),
                "`upstreams` has '{pattern}', which matches no upstream; use {}",
                known.join(" or ")
            );
        }
        Ok(())
    }
}

impl NameList {
    /// `as_compared` normalises a name before it is matched.
    fn new(patterns: &[String], as_compared: fn(&str) -> String) -> anyhow::Result<Self> {
        let expression = |pattern: &String| {
            let pieces: Vec<String> = as_compared(pattern).split('*').map(regex::escape).collect();
            format!("^{}$", pieces.join(".*"))
        };
        let matcher = RegexSetBuilder::new(patterns.iter().map(expression)).case_insensitive(true).build()?;
        Ok(Self { patterns: patterns.to_vec(), matcher })
    }
}

impl std::fmt::Display for NameList {
    fn fmt(&self, text: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.patterns.is_empty() { text.write_str("none") } else { text.write_str(&self.patterns.join(", ")) }
    }
}

pub(super) fn teams(file: &File) -> anyhow::Result<BTreeMap<String, TeamTable>> {
    let mut teams = BTreeMap::new();
    for (name, entry) in &file.teams {
        let is_plain = !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "-_.&".contains(it));
        ensure!(is_plain, "[teams.\"{name}\"]: use letters, digits and dashes for the name, and no spaces");
        if let Some(other) = find_team(&teams, name) {
            anyhow::bail!("[teams.{name}] differs from [teams.{other}] only in letter case; rename one");
        }
        let each = Limits::in_usd(entry.each_daily_usd, entry.each_monthly_usd, entry.session_usd);
        let rules = Rules::new(each, entry.models.as_deref(), entry.upstreams.as_deref());
        let of_each_member = rules.with_context(|| format!("[teams.{name}]"))?;
        let shared = Limits::in_usd(entry.daily_usd, entry.monthly_usd, None);
        teams.insert(name.clone(), TeamTable { shared, of_each_member });
    }
    Ok(teams)
}

/// Finds a team in any letter case, and returns its name as the settings spell it.
pub fn find_team<'a>(teams: &'a BTreeMap<String, TeamTable>, name: &str) -> Option<&'a String> {
    let wanted = name.trim().to_lowercase();
    teams.keys().find(|team| team.to_lowercase() == wanted)
}

/// Like [`find_team`], with an error that lists the teams.
pub fn existing_team<'a>(teams: &'a BTreeMap<String, TeamTable>, name: &str) -> anyhow::Result<&'a String> {
    find_team(teams, name).with_context(|| {
        let others: String = teams.keys().map(|team| format!(", or use {team}")).take(1).collect();
        let more: String = teams.keys().skip(1).map(|team| format!(" or {team}")).collect();
        format!("the settings have no team '{name}'; add [teams.{name}]{others}{more}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_is_special() {
        let models = ["claude-*-4.5".to_owned(), "gemini-3*".to_owned(), "Qwen3:latest".to_owned()];
        let rules = Rules::new(Limits::default(), Some(&models), None).unwrap();
        for allowed in ["Claude-Haiku-4.5", "models/gemini-3-pro", "qwen3", "qwen3:latest"] {
            assert!(rules.allows_model(allowed), "{allowed}");
        }
        for refused in ["claude-haiku-4-5", "x/claude-haiku-4.5", "claude-haiku-4.5:online", "qwen3:70b", "qwen3\n", ""]
        {
            assert!(!rules.allows_model(refused), "{refused}");
        }
    }

    #[test]
    fn a_client_can_only_lower_its_team_s_limits() {
        let (team, own) =
            (Limits::in_usd(Some(5.0), Some(50.0), None), Limits::in_usd(Some(9.0), Some(20.0), Some(1.0)));
        assert_eq!(own.within(team), Limits::in_usd(Some(5.0), Some(20.0), Some(1.0)));
    }
}
