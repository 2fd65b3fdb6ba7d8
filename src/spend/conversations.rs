//! Lists the conversations of a selection, a page at a time.

use std::collections::{HashMap, HashSet};

use super::cells::Cell;
use super::report::{Group, ReportQuery};
use super::retention::{self, OTHERS};
use super::{Dimension, Figure, Selection, Totals};
use crate::calendar::Zone;
use crate::store::{Connection, Result, Row, Value};
use pleat_wire::time::Millis;

/// Each word of a search needs its own query.
const MAX_WORDS: usize = 5;
pub const NAMED_BY: [Dimension; 6] = [
    Dimension::Conversation,
    Dimension::Client,
    Dimension::Harness,
    Dimension::Model,
    Dimension::Project,
    Dimension::Team,
];

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Order {
    Latest,
    Spend,
    Trips,
    Cuts,
    Misses,
    Failed,
}

#[derive(Clone, Copy)]
pub struct Listing<'a> {
    pub selection: &'a Selection,
    /// Each word must occur in one of a conversation's names, such as its client, model or project.
    pub search: &'a str,
    pub order: Order,
    pub skip: usize,
    pub most: usize,
}

/// A conversation in a list. If it has had several models or other names, it shows those under which it spent most.
pub struct ListedConversation {
    /// The conversation's id, client, harness, model, project and team.
    pub names: [String; NAMED_BY.len()],
    pub latest: Millis,
    pub totals: Totals,
}

pub struct FoundConversations {
    pub listed: Vec<ListedConversation>,
    /// The number of conversations on all pages together.
    pub count: usize,
    /// Says which conversations are missing, and why.
    pub note: Option<String>,
}

impl Listing<'_> {
    pub async fn read(&self, connection: &mut Connection<'_>) -> Result<FoundConversations> {
        let note = retention::note(connection, self.selection).await?;
        let found = self.find(connection).await?;
        let Some(&(.., count)) = found.first() else {
            return Ok(FoundConversations { listed: Vec::new(), count: 0, note });
        };
        let selection = self.selection.clone().with(Dimension::Conversation, found.iter().map(|(id, ..)| id.as_str()));
        let groups = ReportQuery::new(&selection, &Zone::default(), &NAMED_BY).ask(connection).await?.groups;
        let mut by_id: HashMap<&str, Vec<&Group>> = HashMap::new();
        groups.iter().for_each(|group| by_id.entry(&group.names[0]).or_default().push(group));
        let listed = found.into_iter().filter_map(|(id, latest, _)| {
            let own = by_id.get(&*id)?.iter();
            let names = own.clone().next()?.names.clone().try_into().ok()?;
            Some(ListedConversation { names, latest, totals: own.map(|it| it.totals).sum() })
        });
        Ok(FoundConversations { listed: listed.collect(), count: count as usize, note })
    }

    async fn find(&self, connection: &mut Connection<'_>) -> Result<Vec<(String, Millis, i64)>> {
        let mut condition = self.selection.condition(connection, &NAMED_BY, false);
        // Filter by conversation id, so that a conversation is ranked by all of its cells and not only those that
        // match.
        for word in self.search.split_whitespace().take(MAX_WORDS) {
            condition.values.push(Value::list(self.with_word(connection, word).await?));
            condition.sql +=
                &format!(" AND conversation IN (SELECT value FROM {})", connection.list(condition.values.len()));
        }
        let sum_of = |figure: Figure| format!("SUM({})", figure.name());
        let rank = match self.order {
            Order::Latest => "MAX(latest)".to_owned(),
            Order::Spend => sum_of(Figure::Cost),
            Order::Trips => sum_of(Figure::RoundTrips),
            Order::Cuts => sum_of(Figure::Cuts),
            Order::Misses => sum_of(Figure::MissCost),
            Order::Failed => sum_of(Figure::Failed),
        };
        let sql = format!(
            "SELECT conversation, MAX(latest), COUNT(*) OVER () FROM sums WHERE {} AND conversation NOT IN ('{OTHERS}', '{}')
             GROUP BY conversation HAVING SUM(round_trips) > 0 ORDER BY {rank} DESC, 2 DESC, 1 LIMIT ${} OFFSET ${}",
            condition.sql,
            Cell::UNKNOWN,
            condition.values.len() + 1,
            condition.values.len() + 2
        );
        condition.values.extend([self.most, self.skip].map(|count| (count as i64).into()));
        connection.query(&sql, &condition.values, |row: &Row| Ok((row.get(0)?, row.get(1)?, row.get(2)?))).await
    }

    /// Finds the conversations that have this word in a name, in any letter case. The databases fold case only for
    /// ASCII, so the query matches any character for other letters, and its results are checked here.
    async fn with_word(&self, connection: &mut Connection<'_>, word: &str) -> Result<HashSet<String>> {
        let word = word.to_lowercase();
        let pattern: String = word.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }).collect();
        let mut condition = self.selection.condition(connection, &NAMED_BY, false);
        condition.values.push(format!("%{pattern}%").into());
        let names = Dimension::NAMED.map(Dimension::name).join(" || ' ' || ");
        let sql = format!(
            "SELECT DISTINCT conversation, {names} FROM sums WHERE {} AND LOWER({names}) LIKE ${}",
            condition.sql,
            condition.values.len()
        );
        let read = |row: &Row| Ok(row.get::<String>(1)?.to_lowercase().contains(&word).then_some(row.get(0)?));
        Ok(connection.query(&sql, &condition.values, read).await?.into_iter().flatten().collect())
    }
}
