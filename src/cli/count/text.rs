//! Formats a count as text.

use std::fmt::{Display, Formatter, Result};

use super::Count;
use super::difference::{Divergence, DivergenceKind, RequestDifference};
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
        writeln!(
            out,
            "\nLargest messages, with their framing markers\n{}",
            columns(&rows.collect::<Vec<_>>(), |column| column == 2)
        )?;
        match self.window.zip(self.window_fill) {
            Some((window, fill)) => writeln!(out, "Window  {} of {} tokens", percent(fill), grouped(window))?,
            None if self.model.is_empty() => {
                writeln!(out, "Window  unknown, as the request names no model; pass --model")?
            }
            None => writeln!(out, "Window  unknown; pass --window")?,
        }
        match &self.cost_usd {
            Some(cost) if cost.cached == cost.cold => {
                let price = Money::from_usd(cost.cold);
                writeln!(out, "Price   {price} without the reply; this model has no discount for cached tokens")?
            }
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
        let change = counted(self.added.unsigned_abs(), "token");
        let size = match self.added {
            ..0 => format!("{change} smaller than"),
            0 => "the same size as".to_owned(),
            1.. => format!("{change} larger than"),
        };
        writeln!(out, "\nThe second request, shown above, is {size} the first")?;
        let rows = self.added_by_section.iter().filter(|(_, added)| *added != 0).map(|(section, added)| {
            let sign = if *added < 0 { '-' } else { '+' };
            vec![format!("  {}", section.label()), format!("{sign}{}", grouped(added.unsigned_abs()))]
        });
        write!(out, "{}", columns(&rows.collect::<Vec<_>>(), |column| column == 1))?;
        let shared = grouped(self.shared_prefix);
        match &self.first_difference {
            None => writeln!(out, "It begins with all of the first, so {shared} tokens can come from the cache."),
            Some(place @ Divergence { kind: DivergenceKind::MissingInSecond, .. }) => {
                writeln!(out, "It ends before {} of the first, so {shared} tokens can come from the cache.", place.at)
            }
            Some(place @ Divergence { kind: DivergenceKind::OtherModel, .. }) => {
                writeln!(
                    out,
                    "Nothing can come from the cache, because the model has changed from {:?} to {:?}.",
                    place.first, place.second
                )
            }
            Some(place) => {
                writeln!(out, "The cacheable prefix first differs in {}, after {shared} tokens:", place.at)?;
                writeln!(out, "  first   {:?}\n  second  {:?}", place.first, place.second)
            }
        }
    }
}
