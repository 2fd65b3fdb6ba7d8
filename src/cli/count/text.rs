//! Formats a count as text.

use std::fmt::{Display, Formatter, Result};

use super::Count;
use super::difference::RequestDifference;
use crate::cli::table::{columns, percent, sections};
use pleat_wire::numbers::{counted, grouped};
use pleat_wire::prices::Money;
use pleat_wire::tokens::Section;

impl Display for Count {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let model =
            if self.model.is_empty() { "an unnamed model".to_owned() } else { self.model.escape_debug().to_string() };
        writeln!(out, "{} tokens for {model} ({})", grouped(self.total), self.api.name())?;
        writeln!(out, "{} with {}\n", if self.exact { "Counted exactly" } else { "Estimated" }, self.method)?;
        write!(out, "{}", sections(&self.sections))?;
        if !self.tools.is_empty() {
            let unused: u64 = self.tools.iter().filter(|tool| !tool.called).map(|tool| tool.tokens).sum();
            writeln!(out, "\nTools")?;
            let rows = self.tools.iter().map(|tool| {
                vec![
                    format!("  {}", tool.name),
                    grouped(tool.tokens),
                    if tool.called { "called" } else { "never called" }.to_owned(),
                ]
            });
            let listed: u64 = self.tools.iter().map(|tool| tool.tokens).sum();
            let added = Some(self.sections[Section::Tools].saturating_sub(listed)).filter(|&tokens| tokens > 0);
            let added = added.map(|tokens| {
                vec!["  (overhead)".to_owned(), grouped(tokens), "the provider's own text around the tools".to_owned()]
            });
            write!(out, "{}", columns(&rows.chain(added).collect::<Vec<_>>(), |column| column == 1))?;
            if unused > 0 {
                writeln!(out, "The tools that were never called add {} to every request.", counted(unused, "token"))?;
            }
        }
        let rows = self.largest_messages.iter().map(|message| {
            vec![
                format!("  [{}]", message.index),
                format!("{:?}", message.role).to_lowercase(),
                grouped(message.tokens),
                message.opening.clone(),
            ]
        });
        writeln!(out, "\nLargest messages\n{}", columns(&rows.collect::<Vec<_>>(), |column| column == 2))?;
        match self.window.zip(self.window_fill) {
            Some((window, fill)) => writeln!(out, "Window  {} of {} tokens", percent(fill), grouped(window))?,
            None if self.model.is_empty() => {
                writeln!(out, "Window  unknown, as the request names no model; pass --model")?
            }
            None => writeln!(out, "Window  unknown; pass --window")?,
        }
        match &self.cost_usd {
            Some(cost) => writeln!(
                out,
                "Price   {} uncached, or {} from the cache, without the reply",
                Money::from_usd(cost.cold),
                Money::from_usd(cost.cached)
            )?,
            None if self.model.is_empty() => writeln!(out, "Price   unknown")?,
            None => writeln!(out, "Price   unpriced; set the model's prices under [models] in pleat.toml")?,
        }
        self.difference.as_ref().map_or(Ok(()), |difference| difference.fmt(out))
    }
}

impl Display for RequestDifference {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let (change, direction) = (self.added.unsigned_abs(), if self.added < 0 { "smaller" } else { "larger" });
        writeln!(out, "\nThe second request, shown above, is {} {direction} than the first", counted(change, "token"))?;
        let changes = self
            .added_by_section
            .iter()
            .filter_map(|(section, added)| Some((section, added.as_i64().filter(|&it| it != 0)?)));
        let rows =
            changes.map(|(section, added)| vec![format!("  {}", section.replace('_', " ")), format!("{added:+}")]);
        write!(out, "{}", columns(&rows.collect::<Vec<_>>(), |column| column == 1))?;
        let shared = grouped(self.shared_prefix);
        match &self.first_difference {
            None => writeln!(out, "It begins with all of the first, so {shared} tokens can come from the cache."),
            Some(place) if place.is_missing_in_second => {
                writeln!(out, "It ends before {} of the first, so {shared} tokens can come from the cache.", place.at)
            }
            Some(place) => {
                writeln!(out, "The cacheable prefix first differs in {}, after {shared} tokens:", place.at)?;
                writeln!(out, "  first   {:?}\n  second  {:?}", place.first, place.second)
            }
        }
    }
}
