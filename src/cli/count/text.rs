//! Formats a count as text.

use std::fmt::{Display, Formatter, Result};

use super::Count;
use super::difference::RequestDifference;
use crate::cli::table::{columns, percent, sections};
use pleat_wire::numbers::grouped;
use pleat_wire::prices::Money;

impl Display for Count {
    fn fmt(&self, out: &mut Formatter<'_>) -> Result {
        let model =
            if self.model.is_empty() { "an unnamed model".to_owned() } else { self.model.escape_debug().to_string() };
        writeln!(out, "{} tokens for {model} ({})", grouped(self.total), self.api.name())?;
        writeln!(out, "{}, by {}\n", if self.exact { "Exact" } else { "An estimate" }, self.method)?;
        write!(out, "{}", sections(&self.sections))?;
        if !self.tools.is_empty() {
            let unused: u64 = self.tools.iter().filter(|tool| !tool.called).map(|tool| tool.tokens).sum();
            writeln!(out, "\nTools (those never called take {} tokens)", grouped(unused))?;
            let rows = self.tools.iter().map(|tool| {
                vec![
                    format!("  {}", tool.name),
                    grouped(tool.tokens),
                    if tool.called { "called" } else { "never called" }.to_owned(),
                ]
            });
            write!(out, "{}", columns(&rows.collect::<Vec<_>>(), |column| column == 1))?;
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
        writeln!(out, "\nThe second request, shown above, adds {:+} tokens to the first", self.added)?;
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
            Some(place) => {
                writeln!(out, "The cacheable prefix first differs in {}, after {shared} tokens:", place.at)?;
                writeln!(out, "  first   {:?}\n  second  {:?}", place.first, place.second)
            }
        }
    }
}
