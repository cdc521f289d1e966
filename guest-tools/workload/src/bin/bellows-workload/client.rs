//! Asks a server on loopback for items of Zipfian popularity. Prints a line for each group of
//! requests: when it ended and how long it took, in microseconds, and its size.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::meter::Failure;
use crate::zipf::Zipf;

const CONNECTIONS: u64 = 4;
/// Requests to Redis are timed in groups of this many, one of which is a write.
const PIPELINE: usize = 20;

type Connection = BufReader<TcpStream>;
/// Makes one request or more, and says how many.
type Request = fn(&mut Connection, &mut Zipf) -> io::Result<usize>;

/// `args` are the protocol, the number of items, the seconds to go on for, and a seed.
pub fn run(args: &[String]) -> Result<(), Failure> {
    let numbers = args.iter().skip(1).map(|text| text.parse::<u32>().ok());
    let numbers: Option<Vec<_>> = numbers.collect();
    let server = match args.first().map(String::as_str) {
        Some("redis") => Some((6379, redis as Request)),
        Some("http") => Some((80, http as Request)),
        _ => None,
    };
    let (Some((port, request)), Some(&[items @ 3..=u32::MAX, seconds, seed])) =
        (server, numbers.as_deref())
    else {
        let usage = "client takes redis or http, 3 items or more, seconds and a seed; see --help";
        return Err(usage.to_owned().into());
    };
    let (began, epoch) = (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default());
    let end = began + Duration::from_secs(seconds.into());
    let ask = move |connection| {
        let mut items = Zipf::new(items, u64::from(seed) * CONNECTIONS + connection);
        let mut server =
            BufReader::with_capacity(1 << 16, TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
        let (mut times, mut start) = (Vec::new(), Instant::now());
        while start < end {
            let count = request(&mut server, &mut items)?;
            let now = Instant::now();
            let took = now - std::mem::replace(&mut start, now);
            times.push((epoch + (now - began), took, count));
        }
        io::Result::Ok(times)
    };
    let threads: Vec<_> = (0..CONNECTIONS)
        .map(|connection| thread::spawn(move || ask(connection)))
        .collect();
    let mut text = String::new();
    for thread in threads {
        let times = thread.join().expect("it does not panic");
        let times = times.map_err(|error| format!("a request to port {port} failed: {error}"))?;
        for (ended, took, count) in times {
            text += &format!("{} {} {count}\n", ended.as_micros(), took.as_micros());
        }
    }
    print!("{text}");
    Ok(())
}

fn line(server: &mut Connection) -> io::Result<String> {
    let mut line = String::new();
    server.read_line(&mut line)?;
    Ok(line.trim_end().to_owned())
}

fn unexpected(line: &str) -> io::Error {
    io::Error::other(format!("the server said {line:?}"))
}

/// Gets a pipeline of `order:ITEM`, which must exist, and writes one of them back.
fn redis(server: &mut Connection, items: &mut Zipf) -> io::Result<usize> {
    let keys = [(); PIPELINE - 1].map(|()| {
        let key = format!("order:{}", items.draw());
        format!("${}\r\n{key}\r\n", key.len())
    });
    let gets = keys
        .each_ref()
        .map(|key| format!("*2\r\n$3\r\nGET\r\n{key}"));
    server.get_mut().write_all(gets.concat().as_bytes())?;
    let (mut head, mut value) = (String::new(), Vec::new());
    for _ in &keys {
        head = line(server)?;
        let len = head
            .strip_prefix('$')
            .and_then(|len| len.parse::<usize>().ok());
        value.resize(len.ok_or_else(|| unexpected(&head))? + 2, 0);
        server.read_exact(&mut value)?;
    }
    let set = format!("*3\r\n$3\r\nSET\r\n{}{head}\r\n", keys[keys.len() - 1]);
    (server.get_mut()).write_all(&[set.as_bytes(), &value].concat())?;
    match line(server)?.as_str() {
        "+OK" => Ok(PIPELINE),
        other => Err(unexpected(other)),
    }
}

/// Gets the file `/ITEM`, which must exist.
fn http(server: &mut Connection, items: &mut Zipf) -> io::Result<usize> {
    let request = format!("GET /{} HTTP/1.1\r\nHost: localhost\r\n\r\n", items.draw());
    server.get_mut().write_all(request.as_bytes())?;
    let (mut header, mut len) = (line(server)?, 0);
    if !header.starts_with("HTTP/1.1 200") {
        return Err(unexpected(&header));
    }
    while !header.is_empty() {
        header = line(server)?;
        if let Some(value) = header.strip_prefix("Content-Length: ") {
            len = value.parse().map_err(|_| unexpected(&header))?;
        }
    }
    match io::copy(&mut server.take(len), &mut io::sink())? == len {
        true => Ok(1),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
