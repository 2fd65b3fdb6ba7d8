//! `--tls-cert` and `--tls-key`

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rcgen::{CertifiedKey, KeyPair};

use crate::support::*;

fn certificate() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

/// As Windows saves them.
fn install(home: &Home, certificate: &CertifiedKey<KeyPair>, key: &CertifiedKey<KeyPair>) {
    let saved = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    home.clone()
        .with("cert.pem", saved(certificate.cert.pem()))
        .with("key.pem", saved(key.signing_key.serialize_pem()));
}

/// The answer to a request over TLS, if the server shows this certificate.
fn ask(pleat: &Pleat, trusted: &CertifiedKey<KeyPair>, head: &str, body: &str) -> Option<String> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(trusted.cert.der().clone()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let connection = rustls::ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    let mut stream = rustls::StreamOwned::new(connection, TcpStream::connect(("127.0.0.1", pleat.port)).unwrap());
    let length = body.len();
    write!(stream, "{head} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
        .ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok().map(|_| answer)
}

#[test]
fn a_reload_takes_a_new_certificate_and_never_falls_back_on_plain_http() {
    const TLS: &str = "tls_cert = 'cert.pem'\ntls_key = 'key.pem'\n";
    let (first, second) = (certificate(), certificate());
    let home = Home::new().with("pleat.toml", TLS);
    install(&home, &first, &first);
    let pleat = Pleat::at(home, &["--upstream", &obliging().url]);
    let trusts = || [&first, &second].map(|it| ask(&pleat, it, "GET /healthz", "").is_some());
    assert_eq!(trusts(), [true, false]);
    assert_has(&ask(&pleat, &first, "POST /v1/responses", &ten_cents().to_string()).unwrap(), &["200 OK", "completed"]);
    let login = format!("token={}", pleat.add_key("ann"));
    assert_has(&ask(&pleat, &first, "POST /me", &login).unwrap(), &["; Secure"]);

    install(&pleat.home, &second, &first);
    assert_has(&reload(&pleat, |settings| settings), &["invalid", "must belong to the first certificate"]);
    assert_eq!(trusts(), [true, false]);
    install(&pleat.home, &second, &second);
    reload(&pleat, |settings| settings);
    assert_eq!(trusts(), [false, true]);
    assert_has(&reload(&pleat, |_| String::new()), &["a restart is needed for tls_cert"]);
    assert_eq!(trusts(), [false, true]);
    let plain = pleat.spend("sk-own");
    assert_eq!((plain.status(), plain.text().contains("https://")), (400, true));
}

#[test]
fn a_file_that_is_missing_or_of_the_wrong_kind_is_named() {
    let (home, made) = (Home::new(), certificate());
    install(&home, &made, &made);
    let faults = [
        (&["--tls-cert", "cert.pem"][..], &["both"][..]),
        (&["--tls-cert", "key.pem", "--tls-key", "key.pem"], &["key.pem has no certificate"]),
        (&["--tls-cert", "cert.pem", "--tls-key", "cert.pem"], &["cert.pem has no private key"]),
        (&["--tls-cert", "cert.pem", "--tls-key", "gone.pem"], &["--tls-key", "gone.pem"]),
    ];
    for (flags, words) in faults {
        home.run(&[&["serve", "--upstream", "openai"], flags].concat()).fails_with(words);
    }
    home.run(&["run", "--tls-cert", "cert.pem", "--", "true"]).fails_with(&["only `pleat serve`"]);
}
