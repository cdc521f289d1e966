//! A VMM's API for tests, which holds each request to what that VMM's published schema says.
//!
//! A **shape** lists only the fields that Bellows uses. It is a type's name, or the words of an
//! enumeration between bars, or an array of one shape, or an object. A key that ends in `!` is required.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bellows_api::{Disk, NewVm, Size, VmSpec};
use serde_json::Value;

use crate::api::{self, Api};

/// Panics unless `value` has the shape.
pub fn assert_shape(value: &Value, shape: &Value) {
    let fits = match (shape, value) {
        (Value::Object(shapes), Value::Object(fields)) => {
            for (key, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                let shape = shapes.get(key).or(shapes.get(&format!("{key}!")));
                assert_shape(
                    field,
                    shape.unwrap_or_else(|| panic!("the schema has no {key}")),
                );
            }
            let mut required = shapes.keys().filter_map(|key| key.strip_suffix('!'));
            required.all(|key| !value[key].is_null())
        }
        (Value::Array(shapes), Value::Array(items)) => {
            items.iter().for_each(|item| assert_shape(item, &shapes[0]));
            true
        }
        (Value::String(name), _) => match name.as_str() {
            "string" => value.is_string(),
            "integer" => value.is_u64(),
            "boolean" => value.is_boolean(),
            words => words.split('|').any(|word| value == word),
        },
        _ => shape == value,
    };
    assert!(fits, "{value} is not {shape}");
}

/// A VM that has one of everything.
pub fn full_spec() -> VmSpec {
    let disk = |text: &str| Disk::parse(text.as_ref()).unwrap();
    VmSpec {
        kernel: Some("/k".into()),
        initrd: Some("/i".into()),
        disks: vec![disk("/a,readonly=on"), disk("/b,aio=io_uring")],
        nets: ["tap=a", "tap=b,mac=52:54:00:00:00:01"]
            .map(|it| it.parse().unwrap())
            .into(),
        ..VmSpec::of(&NewVm::new(&"vm".parse().unwrap(), Size(256 << 20))).unwrap()
    }
}

/// The requests that a mock has had, other than those that only ask.
pub struct Requests(Receiver<(String, Value)>);

impl Requests {
    /// The next one's method and path, and its body. It must have the shape that `schema` has for it.
    pub fn next(&self, schema: &Value) -> (String, Value) {
        let (request, body) = self.0.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_shape(
            &body,
            schema
                .get(&request)
                .unwrap_or_else(|| panic!("there is no {request}")),
        );
        (request, body)
    }
}

/// Serves for the rest of the process's life. `answer` gets each request's method and path, and its body.
/// A number that it returns is a status.
pub fn serve(mut answer: impl FnMut(&str, &Value) -> Value + Send + 'static) -> (Api, Requests) {
    let ((handle, listener), (sender, requests)) = (api::create().unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let Some((request, body)) = read_request(&stream) else {
                continue;
            };
            let answer = answer(&request, &body);
            let (status, text) = (answer.as_u64().unwrap_or(200), answer.to_string());
            let _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{text}",
                text.len()
            );
            if !request.starts_with("GET") {
                let _ = sender.send((request, body));
            }
        }
    });
    (Api(handle), Requests(requests))
}

fn read_request(stream: &UnixStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(stream);
    let lines = (&mut reader).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    Some((head.first()?.strip_suffix(" HTTP/1.1")?.to_owned(), body))
}
