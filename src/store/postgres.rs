//! The store that replicas share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustls_platform_verifier::BuilderVerifierExt;
use tokio::runtime::Handle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{ToSql, Type};

use super::{Backend, Connection, Error, Result, Row, Value, schema};

const HURRIED_WAIT: Duration = Duration::from_secs(1);
const PATIENT_WAIT: Duration = Duration::from_secs(30);
const CONNECT_WAIT: Duration = Duration::from_secs(2);
/// Keeps pleat's advisory locks apart from other programs' in the same database.
const LOCK_SPACE: i64 = 0x706c_6561 << 32;

#[derive(Clone)]
pub struct Postgres {
    config: tokio_postgres::Config,
    verifies: bool,
    root_certificate: Option<String>,
    is_migrated: Arc<AtomicBool>,
}

struct Session {
    client: tokio_postgres::Client,
    driver: tokio::task::AbortHandle,
    statements: HashMap<String, tokio_postgres::Statement>,
    wait: Duration,
}

impl Postgres {
    /// Takes a URL as libpq does. The driver knows neither the `verify-*` modes nor `sslrootcert`.
    pub fn from_url(url: &str) -> std::result::Result<Self, String> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !(base.starts_with("postgres://") || base.starts_with("postgresql://")) {
            return Err("use a URL like postgres://user:password@host/database".to_owned());
        }
        let (mut verifies, mut root_certificate, mut kept) = (false, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match form_urlencoded::parse(pair.as_bytes()).next().as_ref().map(|(name, value)| (&**name, &**value)) {
                Some(("sslmode", "verify-full" | "verify-ca")) => verifies = true,
                Some(("sslrootcert", "system")) => verifies = true,
                Some(("sslrootcert", path)) => (verifies, root_certificate) = (true, Some(path.to_owned())),
                _ => kept.push(pair),
            }
        }
        let config = format!("{base}?{}", kept.join("&")).trim_end_matches('?').parse::<tokio_postgres::Config>();
        let mut config = config.map_err(|error| describe(&error))?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if verifies {
            config.ssl_mode(SslMode::Require);
        }
        config.application_name("pleat");
        Ok(Self { config, verifies, root_certificate, is_migrated: Arc::default() })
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
}

impl Backend for Postgres {
    fn name(&self) -> String {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => host,
            _ => "localhost",
        };
        let port = self.config.get_ports().first().unwrap_or(&5432);
        format!("postgres://{host}:{port}/{}", self.config.get_dbname().unwrap_or_default())
    }

    fn connect(&self) -> Result<Box<dyn Connection>> {
        let tls = self.tls().map_err(|error| Error::Failed(error.to_string()))?;
        let (client, driver) =
            wait(CONNECT_WAIT, self.config.connect(tokio_postgres_rustls::MakeRustlsConnect::new(tls)))?;
        let driver = tokio::spawn(driver).abort_handle();
        let mut session = Session { client, driver, statements: HashMap::new(), wait: CONNECT_WAIT };
        // A replica that freezes inside a transaction must not hold its lock for ever.
        session.batch("SET idle_in_transaction_session_timeout = '10s'; SET client_min_messages = warning")?;
        if !self.is_migrated.load(Relaxed) {
            schema::migrate(&mut session, &self.name())?;
            self.is_migrated.store(true, Relaxed);
        }
        session.wait = PATIENT_WAIT;
        Ok(Box::new(session))
    }
}

impl Connection for Session {
    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        let statement = match self.statements.get(sql) {
            Some(statement) => statement.clone(),
            None => {
                let kind = |value: &Value| if matches!(value, Value::Integer(_)) { Type::INT8 } else { Type::TEXT };
                let types: Vec<Type> = parameters.iter().map(kind).collect();
                let statement = wait(self.wait, self.client.prepare_typed(sql, &types))?;
                self.statements.entry(sql.to_owned()).or_insert(statement).clone()
            }
        };
        let parameters = parameters.iter().map(|value| -> &(dyn ToSql + Sync) {
            match value {
                Value::Integer(value) => value,
                Value::Text(text) => text,
                Value::Null => &None::<&str>,
            }
        });
        let rows = wait(self.wait, self.client.query(&statement, &parameters.collect::<Vec<_>>()))?;
        let value = |row: &tokio_postgres::Row, column| {
            row.try_get(column)
                .map(Value::Integer)
                .or_else(|_| row.try_get(column).map(Value::Text))
                .unwrap_or(Value::Null)
        };
        Ok(rows.iter().map(|row| Row((0..row.len()).map(|column| value(row, column)).collect())).collect())
    }

    fn batch(&mut self, sql: &str) -> Result<()> {
        wait(self.wait, self.client.batch_execute(sql))
    }

    fn begin(&mut self, lock: i64) -> Result<()> {
        self.batch(&format!("BEGIN; SELECT pg_advisory_xact_lock({})", LOCK_SPACE + lock))
    }

    fn list(&self) -> &'static str {
        "json_array_elements_text(CAST($1 AS json)) WITH ORDINALITY AS list (value, key)"
    }

    fn set_hurried(&mut self, is_hurried: bool) {
        self.wait = if is_hurried { HURRIED_WAIT } else { PATIENT_WAIT };
    }

    fn is_open(&self) -> bool {
        !self.client.is_closed()
    }
}

impl Drop for Session {
    /// The driver would otherwise wait for the answer of a server that has stopped answering.
    fn drop(&mut self) {
        self.driver.abort();
    }
}

fn wait<T>(limit: Duration, work: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>) -> Result<T> {
    let runtime = Handle::try_current().map_err(|error| Error::Failed(error.to_string()))?;
    match runtime.block_on(tokio::time::timeout(limit, work)) {
        Ok(outcome) => outcome.map_err(|error| Error::Failed(describe(&error))),
        Err(_) => Err(Error::Failed(format!("no answer within {} s", limit.as_secs()))),
    }
}

fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        // The detail of a database error can quote a row.
        (Some(refusal), _) => refusal.message().to_owned(),
        (_, Some(cause)) => format!("{error}: {cause}"),
        _ => error.to_string(),
    }
}
