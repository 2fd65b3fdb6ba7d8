//! Reservations in the store, through which other processes learn of them.

use super::accounts::Balance;
use crate::runtime::now;
use crate::store::{self, Connection, Lock, Row, Value};
use pleat_wire::prices::Money;
use pleat_wire::time::{Millis, SECOND};

/// A dead process's reservations expire after this long. A running one renews them well before that.
const LEASE: Millis = 30 * SECOND;

pub(super) struct ReservationRequest<'a> {
    pub holder: &'a str,
    pub trip: &'a str,
    pub amount: Money,
    /// Each account with its limit, minus what the holder counts in memory.
    pub headroom: Vec<(&'a str, Money)>,
    /// Requests that can share an account have the same queue, and take turns.
    pub queue: &'a str,
}

pub(super) struct ReservationAnswer {
    pub is_granted: bool,
    /// The balance of each account of the request, without the holder's own reservations.
    pub balances: Vec<Balance>,
}

/// Reserves in all of the accounts if each has money free, and otherwise in none. This takes one round-trip to the
/// store.
pub(super) async fn reserve(
    connection: &mut Connection<'_>,
    request: ReservationRequest<'_>,
) -> store::Result<ReservationAnswer> {
    let ReservationRequest { holder, trip, amount, headroom, queue } = request;
    let mut values: Vec<Value> = vec![holder.into(), trip.into(), now().into()];
    let mut rows = Vec::new();
    for (position, (account, headroom)) in headroom.into_iter().enumerate() {
        values.extend([account.into(), headroom.0.into()]);
        rows.push(format!("({position}, ${}, ${})", values.len() - 1, values.len()));
    }
    // One statement reads both sums, so that a booking cannot fall between them.
    let balances = format!(
        "WITH wanted (place, name, headroom) AS (VALUES {}), balances AS (
             SELECT place, name, headroom, COALESCE((SELECT spent FROM accounts WHERE account = name), 0) AS spent,
                    (SELECT CAST(COALESCE(SUM(amount), 0) AS BIGINT) FROM reservations
                     WHERE account = name AND expires > $3 AND holder <> $1) AS reserved
             FROM wanted)",
        rows.join(", ")
    );
    let insert = format!(
        "{balances} INSERT INTO reservations SELECT $2, name, ${}, $3 + {LEASE}, $1 FROM wanted
         WHERE NOT EXISTS (SELECT 1 FROM balances WHERE spent + reserved >= headroom) ON CONFLICT DO NOTHING",
        values.len() + 1
    );
    let select = format!(
        "{balances} SELECT spent, reserved, (SELECT COUNT(*) FROM reservations WHERE trip = $2) FROM balances ORDER BY place"
    );
    let [a, b, c, ..] = *blake3::hash(queue.as_bytes()).as_bytes();
    connection.begin(Lock::Reservations(u32::from_be_bytes([0, a, b, c])));
    connection.queue(&insert, [values.clone(), vec![amount.0.into()]].concat());
    connection.queue(&select, values);
    let read = |row: &Row| Ok((Balance { spent: Money(row.get(0)?), reserved: Money(row.get(1)?) }, row.sum(2)? > 0));
    let (balances, granted): (Vec<Balance>, Vec<bool>) = connection.commit_and_read(read).await?.into_iter().unzip();
    Ok(ReservationAnswer { is_granted: granted.contains(&true), balances })
}

/// Extends the holder's reservations for these round-trips or, given `None`, all of them.
pub(super) async fn renew(
    connection: &mut Connection<'_>,
    holder: &str,
    trips: Option<Vec<String>>,
) -> store::Result<()> {
    // Skip fresh reservations, because their booking may be deleting them at this moment.
    let mut sql = format!("UPDATE reservations SET expires = $2 WHERE holder = $1 AND expires < $2 - {}", LEASE / 6);
    let mut values = vec![holder.into(), (now() + LEASE).into()];
    if let Some(trips) = trips {
        sql += &format!(" AND trip IN (SELECT value FROM {})", connection.list(3));
        values.push(Value::list(trips));
    }
    connection.execute(&sql, &values).await.map(drop)
}
