//! OpenAPI schemas for the types that cannot derive one: those of other crates, and those with
//! parsers of their own.

use serde_json::json;
use utoipa::openapi::schema::{ObjectBuilder, OneOfBuilder, SchemaType};
use utoipa::openapi::{RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use crate::label::{Labels, MAX_LABELS, MAX_VALUE_CHARACTERS};
use crate::size::Size;

macro_rules! schema {
    ($name:ident, $builder:expr) => {
        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                $builder.into()
            }
        }
        impl ToSchema for $name {}
    };
}

pub enum Rung {}
schema!(Rung, {
    use bellows_policy::Rung::{Ballooning, Spilling, Within};
    string().enum_values(Some([Within, Ballooning, Spilling].map(|it| json!(it))))
});

pub enum Name {}
schema!(
    Name,
    string().pattern(Some("^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"))
);

schema!(
    Size,
    Schema::OneOf(
        OneOfBuilder::new()
            .description(Some(
                "Bytes, or a number and a binary unit such as \"512M\" or \"1.5 GiB\"."
            ))
            .item(
                ObjectBuilder::new()
                    .schema_type(Type::Integer)
                    .minimum(Some(0))
            )
            .item(string().pattern(Some(
                r"^\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([bB]|[kKmMgGtT][iI]?[bB]?)\s*$"
            )))
            .build()
    )
);

schema!(Labels, labels(string()).max_properties(Some(MAX_LABELS)));

pub enum LabelChanges {}
schema!(LabelChanges, {
    let text_or_null = SchemaType::from_iter([Type::String, Type::Null]);
    labels(ObjectBuilder::new().schema_type(text_or_null))
});

fn labels(value: ObjectBuilder) -> ObjectBuilder {
    let key = string().pattern(Some("^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$"));
    let value = value
        .max_length(Some(MAX_VALUE_CHARACTERS))
        .pattern(Some(r"^[^\x00-\x08\x0b-\x1f\x7f-\x9f]*$"));
    ObjectBuilder::new()
        .property_names(Some(key))
        .additional_properties(Some(value))
}

fn string() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String)
}
