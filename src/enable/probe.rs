//! Queries a pleat on this machine, and identifies the program that holds a port.

use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

use crate::proxy::Peer;
use crate::proxy::about::{ABOUT_PATH, About};
use crate::upstream::{client_builder, read_body};

/// How long to wait for an answer. When a service manager holds the socket, the first request waits for pleat to start.
const WAIT: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 1 << 20;

pub enum PortHolder {
    Nobody,
    /// This user's own service.
    Service(About),
    /// This user's `pleat serve` or `pleat run`.
    OtherPleat,
    OtherAccount(u32),
    /// A program that accepts connections but does not answer like pleat.
    OtherProgram,
}

pub enum NoAnswer {
    NothingListens,
    /// The server is too slow, or is a pleat that cannot read its ledger.
    Failing,
    NotPleat,
}

impl PortHolder {
    pub async fn of(address: SocketAddr) -> Self {
        let connection = match tokio::time::timeout(WAIT, TcpStream::connect(address)).await {
            Ok(Ok(connection)) => connection,
            Ok(Err(_)) => return Self::Nobody,
            Err(_) => return Self::OtherProgram,
        };
        let about = ask::<About>(&format!("http://{address}{ABOUT_PATH}")).await;
        // Any program could imitate pleat's answer, so the kernel is asked who owns the socket. The server has accepted
        // this connection by now, because it has answered a later one.
        let other_end = connection.local_addr().ok().map(|own| Peer::new(address, own));
        match (other_end.filter(|end| !end.is_owner()).and_then(|end| end.user()), about) {
            (Some(user), _) => Self::OtherAccount(user),
            (None, Ok(about)) if about.is_service => Self::Service(about),
            (None, Ok(_)) => Self::OtherPleat,
            (None, Err(_)) => Self::OtherProgram,
        }
    }

    /// Describes the holder for an error message. Returns `None` if the port is free or the service holds it.
    pub fn stranger(&self) -> Option<String> {
        match self {
            Self::Nobody | Self::Service(_) => None,
            Self::OtherPleat => Some("another pleat".to_owned()),
            Self::OtherAccount(user) => Some(format!("another program, of the account with user id {user},")),
            Self::OtherProgram => Some("another program".to_owned()),
        }
    }
}

/// Fetches and parses the JSON at a loopback URL.
pub async fn ask<Answer: DeserializeOwned>(url: &str) -> Result<Answer, NoAnswer> {
    let builder = client_builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none());
    let client = builder.timeout(WAIT).build().map_err(|_| NoAnswer::Failing)?;
    let response = client.get(url).send().await.map_err(|error| match error {
        _ if error.is_timeout() => NoAnswer::Failing,
        _ if error.is_connect() => NoAnswer::NothingListens,
        _ => NoAnswer::NotPleat,
    })?;
    if response.status() == http::StatusCode::SERVICE_UNAVAILABLE {
        return Err(NoAnswer::Failing);
    }
    let body = read_body(response, MAX_ANSWER).await.map_err(|_| NoAnswer::NotPleat)?;
    serde_json::from_slice(&body).map_err(|_| NoAnswer::NotPleat)
}
