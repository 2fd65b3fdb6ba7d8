//! Stores the facts and lessons that pleat has learned about each upstream's models.

use super::{Connection, Lock, Result, Store};
use pleat_engine::models::{Learned, Model};
use pleat_wire::time::Millis;

impl Store {
    /// The keys of all stored models. Each is an upstream's address, a space and a name.
    pub async fn model_keys(&self) -> Result<Vec<String>> {
        self.connect().await?.query("SELECT model FROM facts ORDER BY model", &[], |row| row.get(0)).await
    }

    /// Loads everything that is stored about a model.
    pub async fn load_model(&self, model: &Model, now: Millis) -> Result<()> {
        if let Some(stored) = read(&mut self.connect_fail_fast().await?, model).await? {
            model.relist(stored.listed.clone());
            model.merge(stored, now);
        }
        Ok(())
    }

    /// Merges in the lessons that other processes have stored, without writing anything.
    pub async fn refresh_model(&self, model: &Model, now: Millis) -> Result<()> {
        model.merge(read(&mut self.connect_fail_fast().await?, model).await?.unwrap_or_default(), now);
        Ok(())
    }

    /// Exchanges lessons with other processes.
    pub async fn sync_model(&self, model: &Model, now: Millis) -> Result<()> {
        let mut connection = self.connect_fail_fast().await?;
        let stored = read(&mut connection, model).await?;
        let merged = model.merge(stored.clone().unwrap_or_default(), now);
        if stored.as_ref() == Some(&merged) {
            model.mark_stored(&merged);
            return Ok(());
        }
        // The row is read again under the lock, so that no other process's update is overwritten.
        connection.begin(Lock::Models);
        let merged = model.merge(read(&mut connection, model).await?.unwrap_or_default(), now);
        let sql = "INSERT INTO facts VALUES ($1, $2, $3)
                   ON CONFLICT (model) DO UPDATE SET used = excluded.used, body = excluded.body";
        let body = serde_json::to_string(&merged).unwrap_or_default();
        connection.execute(sql, &[model.key.as_str().into(), now.into(), body.into()]).await?;
        connection.commit().await?;
        model.mark_stored(&merged);
        Ok(())
    }
}

async fn read(connection: &mut Connection<'_>, model: &Model) -> Result<Option<Learned>> {
    let key = [model.key.as_str().into()];
    let bodies: Vec<String> =
        connection.query("SELECT body FROM facts WHERE model = $1", &key, |row| row.get(0)).await?;
    Ok(bodies.first().and_then(|body| serde_json::from_str(body).ok()))
}
