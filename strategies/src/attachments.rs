//! Keeps a request within the provider's limits on the number and size of attachments, which screenshots reach before
//! the token limit.

use crate::excerpt::excerpt;
use crate::outline::Outline;
use crate::{At, Conversation, Edit, Item, Kind, Part, Plan, Role};

/// How many attachments a request carries, and their size on the wire.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AttachmentLoad {
    pub count: u64,
    pub bytes: u64,
}

impl AttachmentLoad {
    pub fn of(item: &Item) -> Self {
        let attachments = item.parts.iter().filter(|part| part.kind == Kind::Attachment);
        attachments.fold(Self::default(), |load, part| load + Self { count: 1, bytes: part.bytes })
    }

    pub fn exceeds(self, limit: Self) -> bool {
        self.count > limit.count || self.bytes > limit.bytes
    }
}

impl std::ops::Add for AttachmentLoad {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, bytes: self.bytes + other.bytes }
    }
}

/// Replaces the oldest attachments that `plan` still sends with markers, until the rest are within `target`. The user's
/// latest attachments are replaced last. Attachments that the model has not seen yet only need to be within `limit`.
pub fn shed_attachments(
    plan: &mut Plan,
    conversation: &Conversation<'_>,
    target: AttachmentLoad,
    limit: AttachmentLoad,
) {
    let is_sent = |&(at, part): &(At, &Part)| {
        let is_fixed = conversation.items[at.item].role == Role::System;
        part.kind == Kind::Attachment && !is_fixed && plan.edit(at).is_none() && !plan.removes(conversation, at)
    };
    let mut sent: Vec<(At, &Part)> = conversation.parts(0..conversation.items.len()).filter(is_sent).collect();
    let last_reply = conversation.items.iter().rposition(|item| item.role == Role::Assistant);
    let all = sent
        .iter()
        .fold(AttachmentLoad::default(), |load, (_, part)| load + AttachmentLoad { count: 1, bytes: part.bytes });
    if !all.exceeds(target) {
        return;
    }
    let of_user = Outline::with_nothing_held(conversation).newest_attachments();
    sent.sort_by_key(|(at, _)| (Some(at.item) > last_reply, of_user.iter().any(|(own, _)| own == at)));
    let mut load = AttachmentLoad::default();
    for &(at, part) in sent.iter().rev() {
        load = load + AttachmentLoad { count: 1, bytes: part.bytes };
        if load.exceeds(if Some(at.item) > last_reply { limit } else { target }) {
            plan.edits.push(Edit { item: at.item, part: at.part, text: excerpt(at, part, &[]) });
        }
    }
    plan.edits.sort_by_key(Edit::at);
}
