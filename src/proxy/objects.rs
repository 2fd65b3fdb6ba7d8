//! Tracks the objects that providers store for clients, such as files and responses: who owns each, and which
//! conversation it belongs to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pleat_strategies::Tokens;
use serde::{Deserialize, Serialize};

use crate::spend::RoundTrip;
use crate::store::{self, ObjectRow, Store};
use pleat_wire::cache::{self, Cache};
use pleat_wire::objects::StoredHistory;
use pleat_wire::time::{DAY, Millis};

/// Providers keep a response for a month, and this leaves a wide margin.
const REPLY_LIFETIME: Millis = 62 * DAY;
const MAX_REMEMBERED: u64 = 20_000;
/// While the store is down, objects beyond this many are kept only in the cache.
const MAX_UNSAVED: usize = 50_000;
const SAVE_BATCH: usize = 200;
const SAVE_EVERY: Duration = Duration::from_millis(500);

pub struct Objects {
    store: Arc<Store>,
    remembered: Cache<String, Arc<StoredObject>>,
    unsaved: Mutex<HashMap<String, Arc<StoredObject>>>,
    saving: tokio::sync::Mutex<()>,
}

/// What pleat knows of an object at a provider. It is stored as JSON, so new fields need defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredObject {
    pub client: String,
    pub expires: Millis,
    pub conversation: String,
    pub session: Option<String>,
    /// The size of the history that the object holds.
    pub tokens: Tokens,
    pub unsettled: Option<Box<PendingResponse>>,
}

/// A response that the provider finishes in the background, with its record so far.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingResponse {
    pub path: String,
    pub trip: RoundTrip,
}

impl StoredObject {
    /// The object for a stored reply, or for the history that ends with it.
    pub fn of_reply(trip: &RoundTrip) -> Self {
        Self {
            client: trip.client.clone(),
            expires: trip.at + REPLY_LIFETIME,
            conversation: trip.conversation.clone(),
            session: trip.session.clone(),
            tokens: trip.usage.prompt() + trip.usage.output,
            unsettled: None,
        }
    }

    fn row(&self, key: &str) -> ObjectRow {
        ObjectRow {
            key: key.to_owned(),
            client: self.client.clone(),
            expires: self.expires,
            is_unsettled: self.unsettled.as_ref().is_some_and(|unsettled| unsettled.trip.is_pending()),
            body: serde_json::to_string(self).unwrap_or_default(),
        }
    }
}

pub struct FoundObjects {
    /// The object at each of the paths, if there is one.
    pub objects: Vec<Option<Arc<StoredObject>>>,
    /// The result may be missing objects, because the store did not answer.
    pub is_incomplete: bool,
}

/// The path under which the size and the conversation of a server-held history are kept. A history that grows gets a
/// path that no request can have, so that merely naming an object does not make a client its owner.
pub fn history_path(held: &StoredHistory) -> String {
    if held.grows { format!("history of {}", held.path) } else { held.path.clone() }
}

impl Objects {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            remembered: cache::of_count(MAX_REMEMBERED),
            unsaved: Mutex::default(),
            saving: Default::default(),
        }
    }

    /// Looks up the objects at these paths of the upstream with this `address`.
    pub async fn find(&self, address: &str, paths: &[String]) -> FoundObjects {
        let keys: Vec<String> = paths.iter().map(|path| key(address, path)).collect();
        let mut wanted = keys.clone();
        // With a shared store, another replica may have changed a cached object.
        wanted.retain(|key| self.store.is_shared() || !self.remembered.contains_key(key));
        let stored = if wanted.is_empty() { Ok(Vec::new()) } else { self.store.find_objects(&wanted).await };
        let is_incomplete = stored.is_err();
        let parse = |(key, body): (String, String)| Some((key, Arc::new(serde_json::from_str(&body).ok()?)));
        let stored: HashMap<String, Arc<StoredObject>> = stored.into_iter().flatten().filter_map(parse).collect();
        let unsaved = self.unsaved.lock();
        let newest = |key: &String| unsaved.get(key).or(stored.get(key)).cloned().or_else(|| self.remembered.get(key));
        FoundObjects { objects: keys.iter().map(newest).collect(), is_incomplete }
    }

    pub async fn find_one(&self, address: &str, path: &str) -> Option<Arc<StoredObject>> {
        self.find(address, &[path.to_owned()]).await.objects.pop().flatten()
    }

    /// Remembers an object. This process knows it at once, and the store does after the next [`Objects::save`].
    pub fn keep(&self, address: &str, path: &str, object: StoredObject) {
        let (key, object) = (key(address, path), Arc::new(object));
        if self.remember(&key, &object) {
            let mut unsaved = self.unsaved.lock();
            if unsaved.len() < MAX_UNSAVED || unsaved.contains_key(&key) {
                unsaved.insert(key, object);
            }
        }
    }

    /// Remembers an object that exists only as long as a socket of this process, and so is not saved.
    pub fn keep_in_memory(&self, address: &str, path: &str, object: StoredObject) {
        self.remember(&key(address, path), &Arc::new(object));
    }

    /// Caches the object. Returns false, and does nothing, if it is known to belong to another client.
    fn remember(&self, key: &str, object: &Arc<StoredObject>) -> bool {
        let is_own = self.remembered.get(key).is_none_or(|known| known.client == object.client);
        if is_own {
            self.remembered.insert(key.to_owned(), object.clone());
        }
        is_own
    }

    /// Remembers the current state of a background response. Returns the row that goes into the journal with its
    /// record, so that the store gets both or neither.
    pub fn keep_response(&self, response: &PendingResponse) -> ObjectRow {
        let PendingResponse { path, trip } = response;
        let unsettled = (!trip.finality.is_final()).then(|| Box::new(response.clone()));
        let object = StoredObject { unsettled, ..StoredObject::of_reply(trip) };
        let row = object.row(&key(&trip.upstream_address, path));
        self.keep(&trip.upstream_address, path, object);
        row
    }

    /// Writes the unsaved objects to the store. If that fails, the store logs the error and they wait for the next
    /// call.
    pub async fn save(&self) {
        let _turn = self.saving.lock().await;
        while let Ok(SAVE_BATCH) = self.save_batch().await {}
    }

    /// Saves periodically, for as long as the proxy runs.
    pub async fn keep_up(&self) {
        loop {
            tokio::time::sleep(SAVE_EVERY).await;
            self.save().await;
        }
    }

    pub async fn unsettled(&self, most: usize) -> store::Result<Vec<PendingResponse>> {
        let bodies = self.store.unsettled_objects(most).await?;
        Ok(bodies
            .iter()
            .filter_map(|body| serde_json::from_str::<StoredObject>(body).ok()?.unsettled.map(|it| *it))
            .collect())
    }

    /// Saves one batch, and returns its size.
    async fn save_batch(&self) -> store::Result<usize> {
        let batch: Vec<(String, Arc<StoredObject>)> =
            self.unsaved.lock().iter().take(SAVE_BATCH).map(|(key, object)| (key.clone(), object.clone())).collect();
        if batch.is_empty() {
            return Ok(0);
        }
        self.store.save_objects(batch.iter().map(|(key, object)| object.row(key)).collect()).await?;
        let mut unsaved = self.unsaved.lock();
        for (key, saved) in &batch {
            if unsaved.get(key).is_some_and(|newest| Arc::ptr_eq(newest, saved)) {
                unsaved.remove(key);
            }
        }
        Ok(batch.len())
    }
}

fn key(address: &str, path: &str) -> String {
    format!("{:.32}", blake3::hash(format!("{address} {path}").as_bytes()).to_hex())
}
