//! The PostgreSQL backend, which replicas share.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{ToSql, Type};

use super::error::{Error, Result};
use super::opener::Opener;
use super::pipeline::{Pipeline, Statement};
use super::values::{Row, Value, wrong_type};

/// Keeps pleat's advisory locks apart from other programs' in the same database.
const LOCK_SPACE: i64 = 0x706c_6561 << 32;

#[derive(Clone, PartialEq)]
pub struct Postgres {
    config: tokio_postgres::Config,
    verifies: bool,
    root_certificate: Option<String>,
}

pub(super) struct PostgresSession {
    client: tokio_postgres::Client,
    driver: tokio::task::AbortHandle,
    statements: HashMap<String, tokio_postgres::Statement>,
}

impl Postgres {
    /// Parses a libpq URL. The `verify-*` modes and `sslrootcert` are handled here, because the driver does not know
    /// them.
    pub fn from_url(url: &str) -> std::result::Result<Self, String> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !(base.starts_with("postgres://") || base.starts_with("postgresql://")) {
            return Err("use a URL like postgres://user:password@host/database".to_owned());
        }
        let mut verifies = false;
        let mut root_certificate = None;
        let mut kept = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match form_urlencoded::parse(pair.as_bytes()).next().as_ref().map(|(name, value)| (&**name, &**value)) {
                Some(("sslmode", "verify-full" | "verify-ca")) => verifies = true,
                Some(("sslrootcert", "system")) => verifies = true,
                Some(("sslrootcert", path)) => root_certificate = Some(path.to_owned()),
                _ => kept.push(pair),
            }
        }
        let config = format!("{base}?{}", kept.join("&")).trim_end_matches('?').parse::<tokio_postgres::Config>();
        let mut config = config.map_err(|error| describe(&error))?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if verifies || root_certificate.is_some() {
            config.ssl_mode(SslMode::Require);
        }
        Ok(Self { config, verifies, root_certificate })
    }

    fn tls(&self) -> anyhow::Result<rustls::ClientConfig> {
        use rustls::pki_types::{CertificateDer, pem::PemObject};
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            rustls::ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let builder = match &self.root_certificate {
            Some(path) => {
                let unreadable = |error| anyhow::anyhow!("cannot read sslrootcert {path}: {error}");
                let mut roots = rustls::RootCertStore::empty();
                roots.add_parsable_certificates(CertificateDer::pem_file_iter(path).map_err(unreadable)?.flatten());
                builder.with_root_certificates(roots)
            }
            None if self.verifies => builder.with_platform_verifier()?,
            None => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(super::unverified::AnyServer(provider)))
            }
        };
        Ok(builder.with_no_client_auth())
    }

    pub(super) fn opened_by(mut self, opener: Opener) -> Self {
        self.config.application_name(opener.application_name());
        self
    }

    pub(super) fn name(&self) -> String {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => host,
            _ => "localhost",
        };
        let port = self.config.get_ports().first().unwrap_or(&5432);
        format!("postgres://{host}:{port}/{}", self.config.get_dbname().unwrap_or_default())
    }

    pub(super) async fn open(&self) -> Result<PostgresSession> {
        let tls = crate::runtime::blocking(|| self.tls()).map_err(|error| Error::Failed(error.to_string()))?;
        let (client, driver) = self.config.connect(tokio_postgres_rustls::MakeRustlsConnect::new(tls)).await?;
        let session =
            PostgresSession { client, driver: tokio::spawn(driver).abort_handle(), statements: HashMap::new() };
        // A replica that freezes inside a transaction must not hold its lock for ever.
        session.batch("SET idle_in_transaction_session_timeout = '10s'; SET client_min_messages = warning").await?;
        Ok(session)
    }
}

impl PostgresSession {
    /// Sends the whole pipeline at once, and returns the rows of its last statement.
    pub async fn run(&mut self, pipeline: &Pipeline) -> Result<Vec<Row>> {
        let prepared = self.prepare(&pipeline.statements).await?;
        let begin = pipeline
            .begins_with_lock
            .map(|lock| format!("BEGIN; SELECT pg_advisory_xact_lock({})", LOCK_SPACE + lock.number()));
        let client = &self.client;
        let control = |sql| client.batch_execute(sql).map_ok(|()| None).boxed();
        let queries = prepared.iter().zip(&pipeline.statements).map(|(prepared, statement)| {
            let parameters: Vec<_> = statement.parameters.iter().map(as_parameter).collect();
            async move { client.query(prepared, &parameters).await.map(Some) }.boxed()
        });
        let requests: Vec<_> = begin
            .as_deref()
            .map(control)
            .into_iter()
            .chain(queries)
            .chain(pipeline.commits.then(|| control("COMMIT")))
            .collect();
        // The driver sends a request when it is first polled. If one cannot be sent, the commit is not sent either.
        let mut sent = Vec::new();
        for mut request in requests {
            sent.push(match (&mut request).now_or_never().transpose()? {
                Some(answer) => std::future::ready(Ok(answer)).boxed(),
                None => request,
            });
        }
        let mut rows = Vec::new();
        for request in sent {
            rows = request.await?.unwrap_or(rows);
        }
        rows.iter()
            .map(|row| (0..row.len()).map(|column| value_at(row, column)).collect::<Result<_>>().map(Row))
            .collect()
    }

    async fn prepare(&mut self, statements: &[Statement]) -> Result<Vec<tokio_postgres::Statement>> {
        let mut all = Vec::new();
        for Statement { sql, parameters } in statements {
            if !self.statements.contains_key(sql) {
                let types: Vec<Type> = parameters.iter().map(type_of).collect();
                self.statements.insert(sql.clone(), self.client.prepare_typed(sql, &types).await?);
            }
            all.extend(self.statements.get(sql).cloned());
        }
        Ok(all)
    }

    pub async fn batch(&self, sql: &str) -> Result<()> {
        Ok(self.client.batch_execute(sql).await?)
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }
}

impl Drop for PostgresSession {
    /// Aborts the driver, which would otherwise wait for ever on a server that has stopped answering.
    fn drop(&mut self) {
        self.driver.abort();
    }
}

fn type_of(value: &Value) -> Type {
    if matches!(value, Value::Integer(_)) { Type::INT8 } else { Type::TEXT }
}

fn as_parameter(value: &Value) -> &(dyn ToSql + Sync) {
    match value {
        Value::Integer(value) => value,
        Value::Text(text) => text,
        Value::Null => &None::<&str>,
    }
}

fn value_at(row: &tokio_postgres::Row, column: usize) -> Result<Value> {
    let integer = row.try_get::<_, Option<i64>>(column).map(|integer| integer.map(Value::Integer));
    let value = integer.or_else(|_| row.try_get::<_, Option<String>>(column).map(|text| text.map(Value::Text)));
    Ok(value.map_err(|_| wrong_type(column))?.unwrap_or(Value::Null))
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Failed(describe(&error))
    }
}

fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        // The detail of a database error is left out, because it can quote a row.
        (Some(refusal), _) => refusal.message().to_owned(),
        (_, Some(cause)) => format!("{error}: {cause}"),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_libpq_reads_it_and_its_password_is_never_shown() {
        let verified = Postgres::from_url("postgresql://ann:secret@db:6432/ledger?sslmode=verify-full").unwrap();
        assert_eq!(verified.name(), "postgres://db:6432/ledger");
        assert!(verified.verifies && verified.config.get_ssl_mode() == SslMode::Require);
        let with_root = Postgres::from_url("postgres://db/ledger?sslrootcert=%2Fetc%2Fca.pem").unwrap();
        assert_eq!(with_root.root_certificate.as_deref(), Some("/etc/ca.pem"));
        assert!(Postgres::from_url("mysql://db/ledger").is_err_and(|fix| fix.contains("postgres://")));
    }
}
