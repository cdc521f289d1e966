//! The surface of an OpenAPI document.

use std::collections::BTreeSet;

use serde_json::Value;

use super::surface::Surface;

const PROSE: [&str; 5] = ["description", "summary", "example", "examples", "tags"];
/// Keywords that narrow what a schema allows.
const LIMITS: [&str; 10] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "pattern",
    "additionalProperties",
];

/// A field that is required binds the client in a request, and the server in a response.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Request,
    Response,
}

struct Walk<'a> {
    schemas: &'a Value,
    seen: BTreeSet<(&'a str, Direction)>,
    surface: Surface,
}

/// Every route, method, parameter, status, schema, field, type and enum value of `document`.
pub fn rest_api(document: &Value) -> Surface {
    let components = &document["components"];
    let mut walk = Walk {
        schemas: &components["schemas"],
        seen: BTreeSet::new(),
        surface: Surface::default(),
    };
    for (route, methods) in entries(&document["paths"]) {
        walk.node(route, methods, Direction::Response);
    }
    for (name, _) in entries(walk.schemas) {
        if !walk.seen.contains(&(name, Direction::Request)) {
            walk.schema(name, Direction::Response);
        }
    }
    let security = &components["securitySchemes"];
    walk.node("securitySchemes", security, Direction::Request);
    walk.surface
}

fn entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let entries = object.as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.as_str(), value))
}

/// What tells a member of a list from the others, wherever in the list it is.
fn label(member: &Value) -> String {
    let tag = entries(&member["properties"]).find_map(|(_, field)| field["enum"][0].as_str());
    let names = ["name", "$ref", "type"].map(|key| member[key].as_str());
    let name = tag.or(names.into_iter().flatten().next());
    name.map_or_else(|| member.to_string(), str::to_owned)
}

impl<'a> Walk<'a> {
    fn schema(&mut self, name: &'a str, direction: Direction) {
        if self.seen.insert((name, direction)) {
            self.node(name, &self.schemas[name], direction);
        }
    }

    fn node(&mut self, at: &str, node: &'a Value, direction: Direction) {
        self.surface.offer(at, "");
        let is_request = direction == Direction::Request;
        for (key, value) in entries(node).filter(|(key, _)| !PROSE.contains(key)) {
            let here = format!("{at} {key}");
            let direction = match key {
                "parameters" | "requestBody" => Direction::Request,
                _ => direction,
            };
            match (key, value) {
                ("properties", _) => {
                    for (name, field) in entries(value) {
                        self.node(&format!("{at}.{name}"), field, direction);
                    }
                }
                ("required", Value::Array(fields)) if is_request => {
                    for field in fields {
                        self.surface.demand(at, field);
                    }
                }
                ("required", Value::Bool(_)) if is_request => {}
                ("required" | "enum", Value::Array(words)) => {
                    for word in words {
                        self.surface.offer(format!("{here} {word}"), "");
                    }
                }
                ("parameters" | "oneOf" | "anyOf" | "allOf", Value::Array(members)) => {
                    for member in members {
                        let part = format!("{key} {}", label(member));
                        self.part(at, &part, member, direction);
                    }
                }
                (_, Value::Object(_)) => self.part(at, key, value, direction),
                _ if is_request && LIMITS.contains(&key) => {
                    self.surface.demand(at, format!("{key} {value}"));
                }
                _ => self.surface.offer(here, value),
            }
        }
        if let Some(name) = node["$ref"].as_str().and_then(|to| to.rsplit('/').next()) {
            self.schema(name, direction);
        }
    }

    fn part(&mut self, whole: &str, name: &str, part: &'a Value, direction: Direction) {
        if direction == Direction::Request && part["required"] == true {
            self.surface.demand(whole, name);
        }
        self.node(&format!("{whole} {name}"), part, direction);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCUMENT: &str = r##"{
        "paths": {"/vms": {"post": {
            "description": "Starts one",
            "parameters": [{"name": "wait", "in": "query", "required": false}],
            "requestBody": {"content": {"json": {"schema": {"$ref": "#/s/New"}}}},
            "responses": {"201": {"content": {"json": {"schema": {"$ref": "#/s/Vm"}}}}, "409": {}}
        }}},
        "components": {"schemas": {
            "New": {"required": ["name"], "properties": {"name": {}, "cpus": {"maximum": 9}}},
            "Vm": {"required": ["used"], "properties": {"used": {"type": "integer"}, "tags": {}}},
            "Event": {"oneOf": [{"type": "null"}, {"type": "string", "enum": ["up", "down"]}]}
        }}
    }"##;

    fn breaks(from: &str, to: &str) -> String {
        assert!(DOCUMENT.contains(from), "{from}");
        let surface = |text: &str| rest_api(&text.parse().unwrap());
        let next = surface(&DOCUMENT.replace(from, to));
        surface(DOCUMENT).breaks(&next).join("\n")
    }

    #[test]
    fn what_would_break_a_client_is_found() {
        for (from, to, found) in [
            ("/vms", "/machines", "gone: /vms"),
            ("post", "put", "gone: /vms post"),
            ("wait", "block", "gone: /vms post parameters wait"),
            ("query", "header", "changed: /vms post parameters wait in"),
            ("false", "true", "required: /vms post: parameters wait"),
            ("409", "422", "gone: /vms post responses 409"),
            ("Event", "News", "gone: Event"),
            ("tags", "labels", "gone: Vm.tags"),
            ("integer", "string", "changed: Vm.used type"),
            ("down", "off", r#"gone: Event oneOf string enum "down""#),
            (r#"["used"]"#, "[]", r#"gone: Vm required "used""#),
            (r#"["name"]"#, r#"["cpus"]"#, r#"required: New: "cpus""#),
            (": 9", ": 8", "required: New.cpus: maximum 8"),
        ] {
            assert!(breaks(from, to).contains(found), "{}", breaks(from, to));
        }
    }

    #[test]
    fn additions_and_prose_are_free() {
        for (from, to) in [
            ("Starts one", "Creates one"),
            (r#"["name"]"#, "[]"),
            (r#""name": {}"#, r#""name": {}, "disk": {}"#),
            (r#"["used"]"#, r#"["tags", "used"]"#),
            (r#""up""#, r#""paused", "up""#),
            (r#""oneOf": ["#, r#""oneOf": [{"type": "integer"}, "#),
        ] {
            assert_eq!(breaks(from, to), "");
        }
    }
}
