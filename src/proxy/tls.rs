//! The TLS handshake with a client, and a helpful error for one that speaks plain HTTP.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::write_timeout::WriteTimeout;

/// Every handshake begins with this byte.
const HANDSHAKE_RECORD: u8 = 0x16;
const USE_HTTPS: &str = "pleat: this port speaks TLS; begin the URL with https://\n";

pub async fn accept(
    config: Arc<rustls::ServerConfig>,
    mut stream: TcpStream,
    timeout: Duration,
) -> io::Result<TlsStream<WriteTimeout>> {
    let handshake = async {
        let mut first = [0];
        if stream.peek(&mut first).await? == 1 && first != [HANDSHAKE_RECORD] {
            let head = format!("HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: {}", USE_HTTPS.len());
            stream.write_all(format!("{head}\r\n\r\n{USE_HTTPS}").as_bytes()).await?;
            stream.shutdown().await?;
            // Closing with unread bytes would reset the connection before the client has read the answer.
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
            return Err(io::ErrorKind::InvalidData.into());
        }
        TlsAcceptor::from(config).accept(WriteTimeout::new(stream, timeout)).await
    };
    tokio::time::timeout(timeout, handshake).await?
}
