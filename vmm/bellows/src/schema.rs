//! OpenAPI schemas for the types that cannot derive one: those of other crates, and those with
//! parsers of their own.

use serde_json::json;
use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder, OneOfBuilder};
use utoipa::openapi::{RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use crate::driver::VmmChoice;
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

/// A stand-in for an enum, whose values are spelt by the enum's own `Serialize`.
macro_rules! stand_in {
    ($name:ident for $real:ty: $($variant:ident),+) => {
        pub enum $name {}
        schema!($name, string().enum_values(Some([$(json!(<$real>::$variant)),+])));
    };
}

stand_in!(Rung for bellows_policy::Rung: Within, Ballooning, Spilling);
stand_in!(Tracking for bellows_pager::Tracking: ReadsAndWrites, Writes);
stand_in!(Format for bellows_pager::Format: Auto, Lz4, Zstd, Mxt, Compresso);
stand_in!(Vmm for VmmChoice: Auto, Builtin, CloudHypervisor, Qemu);

pub enum Name {}
schema!(
    Name,
    string().pattern(Some("^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"))
);

pub enum FaultLatency {}
schema!(
    FaultLatency,
    ObjectBuilder::new()
        .description(Some(
            "Bucket i counts the remaining faults under 2^i µs; the last has no bound."
        ))
        .property("buckets", ArrayBuilder::new().items(u64::schema()))
        .required("buckets")
        .property("total_ns", u64::schema())
        .required("total_ns")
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

fn string() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String)
}
