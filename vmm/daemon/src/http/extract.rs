//! Reads a request's path, parameters and body. axum's own extractors answer in plain text, insist on a content
//! type, and wait for a body for ever.

use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use hyper::body::Body as _;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_path_to_error::Segment;
use tokio::time::timeout;

use super::problem::Problem;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

/// The `{name}` in a route. It is only ever looked up.
pub struct Named(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let name = Path::from_request_parts(parts, state).await;
        let detail = "nothing has a name that is not UTF-8";
        (name.map(|Path(name)| Self(name))).map_err(|_| Problem::new(StatusCode::NOT_FOUND, detail))
    }
}

/// The parameters after the `?`.
pub struct Parameters<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        (Query::try_from_uri(&parts.uri).map(|Query(parameters)| Self(parameters)))
            .map_err(|error| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, error.body_text()))
    }
}

/// A JSON object, whatever content type it came with.
pub struct Object<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Object<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let bytes = timeout(BODY_TIMEOUT, read(request)).await.map_err(|_| {
            let detail = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
        })??;
        parse(&bytes).map(Self)
    }
}

async fn read(request: Request) -> Result<Vec<u8>, Problem> {
    let too_large = || {
        let detail = format!("a body has at most {MAX_BODY_BYTES} bytes");
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    };
    let asks_first = request.headers().contains_key(header::EXPECT);
    let announced = request.body().size_hint().lower();
    let mut body = request.into_body().into_data_stream();
    if announced > MAX_BODY_BYTES as u64 {
        if !asks_first {
            discard(body);
        }
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    while let Some(chunk) = body.next().await {
        let chunk = chunk.map_err(|error| malformed("cannot read the body", error))?;
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            discard(body);
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// Many clients read no answer until they have sent everything, and would see only a broken pipe.
pub fn discard(body: BodyDataStream) {
    tokio::spawn(timeout(BODY_TIMEOUT, body.for_each(async |_| ())));
}

fn malformed(what: &str, cause: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, format!("{what}: {cause}"))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    const NOT_JSON: &str = "the body is not JSON";
    let text = str::from_utf8(bytes).map_err(|error| malformed(NOT_JSON, error))?;
    let text = text.trim_start_matches('\u{feff}');
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| malformed(NOT_JSON, error))?;
    // serde would take an array for the fields in order.
    if !text.trim_start().starts_with('{') {
        let detail = "the body is not a JSON object";
        return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, detail));
    }
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(
        |error| {
            let cause = error.inner().to_string();
            let (field, detail) = match error.path().iter().next() {
                Some(Segment::Map { key }) => (Some(key.as_str()), error.to_string()),
                // A missing or repeated field is the object's error, and only the message names it.
                _ => (cause.split('`').nth(1), cause.clone()),
            };
            Problem::new(StatusCode::UNPROCESSABLE_ENTITY, detail).blaming(field)
        },
    )
}
