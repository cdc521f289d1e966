//! The parts of the OpenAPI document that the routes share.

use bellows_api::Event;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};

use super::problem::{MEDIA_TYPE, Problem};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Bellows", description = "A memory manager that keeps each VM inside the DRAM it bought"),
    components(schemas(Problem, Event)),
    // The Unix socket takes no token.
    security((), ("token" = []))
)]
struct Base;

/// The document before any route is added.
pub fn base() -> OpenApi {
    <Base as utoipa::OpenApi>::openapi()
}

/// Adds the errors that follow from each route's shape, and gives every error its body.
pub fn complete(mut document: OpenApi) -> OpenApi {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    (document.components.get_or_insert_default()).add_security_scheme("token", bearer);
    for (path, it) in &mut document.paths.paths {
        let operations = [
            &mut it.get,
            &mut it.post,
            &mut it.put,
            &mut it.patch,
            &mut it.delete,
        ];
        for operation in operations.into_iter().flatten() {
            add_errors(path, operation);
        }
    }
    document
}

fn add_errors(path: &str, operation: &mut Operation) {
    let has_body = matches!(&operation.request_body,
        Some(RefOr::T(body)) if body.content.contains_key("application/json"));
    let responses = &mut operation.responses.responses;
    let lists = |status| responses.contains_key(status);
    let unauthorized = "Over TCP, the bearer token is missing or wrong";
    let conflict = "The host's state does not allow it, as when the DRAM is not there";
    for (status, applies, description) in [
        ("400", has_body || lists("101"), "The request is malformed"),
        ("401", true, unauthorized),
        ("404", path.contains('{'), "Nothing has that name"),
        ("408", has_body, "The body stalled"),
        ("409", lists("409"), conflict),
        (
            "410",
            lists("410"),
            "The VM has not arrived, and never will",
        ),
        ("413", has_body, "The body is over 64 KiB"),
        (
            "422",
            has_body || lists("422"),
            "A field is unknown, missing or wrong",
        ),
        ("500", lists("500"), "The host failed"),
    ] {
        if applies {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new()
                .description(description)
                .content(MEDIA_TYPE, content);
            responses.insert(status.to_owned(), response.build().into());
        }
    }
}
