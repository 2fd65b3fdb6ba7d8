//! Merges the records of a call that passed through several pleats which share a store, as when `pleat run` starts in a
//! shell that points at a server. Each pleat is a hop, and records the call under the id of the one nearest the
//! provider.
//!
//! Merging gives the same result in any order and however often a hop's record arrives, so the journal can be replayed.

use std::cmp::Reverse;

use super::{Finality, RoundTrip};

impl RoundTrip {
    /// Each pleat's own record of the call, starting with the one nearest the provider.
    pub(super) fn hops(&self) -> &[Self] {
        if self.hops.is_empty() { std::slice::from_ref(self) } else { &self.hops }
    }

    /// Returns the record that replaces this one when `other` arrives with the same id, or `None` if `other` adds
    /// nothing.
    pub(super) fn merged_with(&self, other: &Self) -> Option<Self> {
        let is_newer = |hop: &&Self| !self.hops().iter().any(|old| old.depth == hop.depth && old.rank() >= hop.rank());
        let mut hops: Vec<Self> = other.hops().iter().filter(is_newer).cloned().collect();
        if hops.is_empty() {
            return None;
        }
        hops.extend_from_slice(self.hops());
        // The sort is stable, so at each depth the new record is kept.
        hops.sort_by_key(|hop| hop.depth);
        hops.dedup_by_key(|hop| hop.depth);
        let merged = if hops.len() == 1 { hops.pop() } else { merge(hops) }?;
        Some(Self { calls: self.calls.max(other.calls), ..merged })
    }

    /// Ranks the records that one pleat has made of a call. The highest wins, since a later estimate has seen more.
    fn rank(&self) -> (Finality, u64, u16) {
        let progress = (self.finality == Finality::InFlight).then_some((self.latency_ms, self.status));
        let (latency_ms, status) = progress.unwrap_or_default();
        (self.finality, latency_ms, status)
    }
}

/// Takes each fact from the hop that knows it best.
fn merge(hops: Vec<RoundTrip>) -> Option<RoundTrip> {
    // The innermost hop has seen the provider, and the outermost one the harness.
    let (inner, outer) = (hops.first()?, hops.last()?);
    let billed = hops.iter().max_by_key(|hop| (hop.finality, hop.cost.is_some(), Reverse(hop.depth)))?;
    let shortened = hops.iter().rfind(|hop| hop.received > hop.sections.total()).unwrap_or(outer);
    let label = |of: fn(&RoundTrip) -> &Option<String>| hops.iter().rev().find_map(|hop| of(hop).clone());
    Some(RoundTrip {
        at: inner.at,
        depth: inner.depth,
        client: inner.client.clone(),
        team: inner.team.clone(),
        upstream: inner.upstream.clone(),
        billing: inner.billing,
        upstream_address: inner.upstream_address.clone(),

        purpose: outer.purpose,
        harness: outer.harness.clone(),
        conversation: outer.conversation.clone(),
        session: label(|hop| &hop.session),
        kind: outer.kind,
        tag: label(|hop| &hop.tag),
        project: label(|hop| &hop.project),
        run: label(|hop| &hop.run),

        strategy: shortened.strategy.clone(),
        received: shortened.received,
        sections: shortened.sections,
        window: shortened.window,
        cut: shortened.cut,
        inherited_cut: shortened.inherited_cut.clone(),
        without_pleat: shortened.without_pleat,
        spared_summary: shortened.spared_summary,
        under_cost_trigger: shortened.under_cost_trigger,
        needless_summary: shortened.needless_summary,
        saved: shortened.saved,
        could_save: shortened.could_save,
        beyond_window: shortened.beyond_window,
        miss: shortened.miss,
        pause_ms: shortened.pause_ms,
        tool_changes: shortened.tool_changes.clone(),

        hops: hops.clone(),
        ..billed.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use pleat_wire::prices::Money;

    fn hop(depth: u8, finality: Finality, cost: i64) -> RoundTrip {
        let name = format!("hop {depth}");
        let (client, project) = (name.clone(), Some(name));
        RoundTrip { depth, finality, client, project, cost: Some(Money(cost)), ..RoundTrip::default() }
    }

    #[test]
    fn the_order_of_the_hops_and_their_repetition_change_nothing() {
        let hops = [hop(0, Finality::InFlight, 9), hop(0, Finality::Final, 5), hop(1, Finality::Final, 6)];
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let merge_in = |stored: RoundTrip, &next: &usize| stored.merged_with(&hops[next]).unwrap_or(stored);
            let merged = order.iter().fold(hops[order[0]].clone(), merge_in);
            let found = (merged.cost, merged.client.as_str(), merged.project.as_deref(), merged.hops.len());
            assert_eq!(found, (Some(Money(5)), "hop 0", Some("hop 1"), 2), "{order:?}");
            assert!(hops.iter().chain([&merged]).all(|again| merged.merged_with(again).is_none()), "{order:?}");
        }
    }

    #[test]
    fn a_whole_reply_outranks_the_estimate_of_a_pleat_that_died() {
        let merged = hop(0, Finality::InFlight, 9).merged_with(&hop(1, Finality::Final, 6));
        assert_eq!(merged.map(|it| (it.cost, it.finality)), Some((Some(Money(6)), Finality::Final)));
    }
}
