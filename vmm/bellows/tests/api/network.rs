//! TCP and TLS, on loopback.

use std::io::Write;
use std::net::TcpStream;

use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::host::{Host, PATIENCE, Reply, request};

const TOKEN: &str = "a-token-for-these-tests";
const FLAGS: [&str; 8] = [
    "--dram",
    "1G",
    "--log-format",
    "json",
    "--listen",
    "127.0.0.1:0",
    "--token-file",
    "token",
];

fn with_token() -> Host {
    let host = Host::new();
    host.write("token", &format!("{TOKEN}\r\n"));
    host
}

fn connect(host: &Host, scheme: &str) -> TcpStream {
    let line = host.logged("message", "listening");
    let stream =
        TcpStream::connect(line["url"].as_str().unwrap().strip_prefix(scheme).unwrap()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub fn unsafe_listeners_are_refused() {
    let host = Host::new();
    host.assert_refuses(&FLAGS[..6], &["token_file"]);
    // There is no token file yet, so this could not listen even if the check for TLS were lost.
    host.assert_refuses(
        &[
            "--dram",
            "1G",
            "--listen",
            "0.0.0.0:0",
            "--token-file",
            "token",
        ],
        &["TLS"],
    );
    for token in ["", "\n", "short", "two words that are long enough"] {
        host.write("token", token);
        host.assert_refuses(&FLAGS, &["token_file", "one word"]);
    }
    host.write("token", TOKEN);
    host.assert_refuses(
        &[&FLAGS[..], &["--tls-cert", "token"]].concat(),
        &["tls_key"],
    );
    host.assert_refuses(
        &[&FLAGS[..], &["--tls-cert", "token", "--tls-key", "token"]].concat(),
        &["tls_cert"],
    );
    host.assert_refuses(&["--dram", "1G", "--token-file", "token"], &["listen"]);
}

pub fn every_route_needs_the_token() {
    let host = with_token().start(&FLAGS);
    let ask = |line: &str, headers: &str, body: &str| {
        let mut stream = connect(&host, "http://");
        stream
            .write_all(request(line, headers, body).as_bytes())
            .unwrap();
        Reply::read(stream)
    };
    let mut lines = vec![
        "GET /nowhere".to_owned(),
        format!("PUT /v1/host?token={TOKEN}"),
    ];
    for (path, operations) in host.get("/openapi.json")["paths"].as_object().unwrap() {
        let line =
            |method: &String| format!("{} {}", method.to_uppercase(), path.replace("{name}", "a"));
        lines.extend(operations.as_object().unwrap().keys().map(line));
    }
    let wrong = [
        String::new(),
        "Authorization: Bearer \r\n".to_owned(),
        format!("Authorization: Bearer {}\r\n", &TOKEN[..TOKEN.len() - 1]),
        format!("Authorization: Bearer {TOKEN}x\r\n"),
        format!("Authorization: Basic {TOKEN}\r\n"),
    ];
    for line in &lines {
        for headers in &wrong {
            let reply = ask(line, headers, "");
            reply.assert_problem(401, None);
            assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
        }
    }
    let right = format!("Authorization: bearer {TOKEN}\r\n");
    ask(
        &format!("POST /v1/blocks?{TOKEN}"),
        &right,
        r#"{"name": "a", "dram": "1M"}"#,
    )
    .expect(201);
    ask("GET /v1/blocks/a", &right, "").expect(200);
    assert!(
        host.logged("method", "POST")["peer"]
            .as_str()
            .unwrap()
            .starts_with("127.0.0.1:")
    );
    assert!(!host.log().contains(TOKEN));
}

pub fn tls_carries_the_api() {
    let host = with_token();
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let flags = [&FLAGS[..], &["--tls-cert", "cert", "--tls-key", "key"]].concat();
    host.write("cert", &identity.cert.pem());
    host.write("key", &rcgen::KeyPair::generate().unwrap().serialize_pem());
    host.assert_refuses(&flags, &["tls_cert", "tls_key"]);
    host.write("key", &identity.signing_key.serialize_pem());
    let host = host.start(&flags);

    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is a far lighter build"
    )]
    let config = ClientConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let _silent = connect(&host, "https://");
    for (headers, status) in [
        (format!("Authorization: Bearer {TOKEN}\r\n"), 200),
        (String::new(), 401),
    ] {
        let client =
            ClientConnection::new(config.clone().into(), "localhost".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(client, connect(&host, "https://"));
        stream
            .write_all(request("GET /v1/host", &headers, "").as_bytes())
            .unwrap();
        Reply::read(stream).expect(status);
    }
}
