//! A request parsed into items, each of which is a span of the original bytes. An item that an earlier request had is
//! decoded only if its text is needed.

mod counting;
mod digest;
mod earlier;
mod fingerprint;
mod item;
mod memo;
mod scan;
mod view;

pub use digest::{Digest, digest, link};
pub use fingerprint::{Entry, RunningTotals};
pub use item::DecodedItem;
pub use memo::Memo;
pub use scan::{Scan, Unreadable, has_too_many_values};
pub use view::{KnownPrefix, LITTLE_WORK, Prompt, StablePrefix};
