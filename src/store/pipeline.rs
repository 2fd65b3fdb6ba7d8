//! A batch of statements, which is the unit of work for either database.

use super::values::Value;

/// Statements that are sent together, without waiting for each one's answer.
#[derive(Default)]
pub(super) struct Pipeline {
    pub begins_with_lock: Option<Lock>,
    pub statements: Vec<Statement>,
    pub commits: bool,
}

pub(super) struct Statement {
    pub sql: String,
    pub parameters: Vec<Value>,
}

/// The lock that a transaction takes. Transactions with the same lock run one at a time.
#[derive(Clone, Copy)]
pub enum Lock {
    Migration,
    /// Guards the records, their sums and the accounts.
    Ledger,
    Models,
    Objects,
    Clock,
    /// Guards the clients, their keys and the grants.
    Keys,
    /// Guards nothing. The readiness check takes it to find out whether a transaction can start.
    Probe,
    /// Guards the reservations of one queue, which is identified by a hash of its name.
    Reservations(u32),
}

impl Lock {
    /// The number of PostgreSQL's advisory lock. Replicas of different versions share these, so none may change.
    pub(super) fn number(self) -> i64 {
        match self {
            Self::Migration => 1,
            Self::Ledger => 2,
            Self::Models => 3,
            Self::Objects => 4,
            Self::Clock => 5,
            Self::Keys => 6,
            Self::Probe => 7,
            Self::Reservations(queue) => 1000 + i64::from(queue),
        }
    }
}
