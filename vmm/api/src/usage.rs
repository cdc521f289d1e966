//! What VMs and blocks had over a period, for billing.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The usage of a period. Each figure stands in one row only, so rows can be added up.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The period's first instant.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    /// The first instant after it.
    #[schema(value_type = String, format = DateTime)]
    pub to: Timestamp,
    /// The start of the oldest record that the host has, if it has any.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub recorded_since: Option<Timestamp>,
    /// By name, and then by age.
    pub rows: Vec<UsageRow>,
}

/// What a row is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AccountKind {
    /// A VM, with the DRAM that it bought for itself.
    Vm,
    /// A purchase that is no single VM's.
    Block,
}

impl AccountKind {
    /// As JSON spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Vm => "vm",
            Self::Block => "block",
        }
    }
}

/// One VM or block, for as long as it had one set of labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Account {
    /// Its name.
    pub name: String,
    /// Tells it from others that have had the name. Null if it is older than the host's records.
    #[schema(required, value_type = Option<String>, format = DateTime)]
    pub created: Option<Timestamp>,
    /// A VM or a block.
    pub kind: AccountKind,
    /// The block that it is, or is in.
    pub block: String,
    /// Its block's labels, and its own over them.
    pub labels: BTreeMap<String, String>,
}

/// What an account had within a period.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    /// Whose it is.
    #[serde(flatten)]
    pub account: Account,
    /// When it first had anything in the period.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    /// When it last did.
    #[schema(value_type = String, format = DateTime)]
    pub to: Timestamp,
    /// The time that the row covers.
    pub hours: f64,
    /// The part of that in which no daemon watched. It adds nothing to the DRAM used.
    pub unmeasured_hours: f64,
    /// Memory that the guest saw, while it ran or was paused.
    pub memory_gib_hours: f64,
    /// The purchase.
    pub dram_bought_gib_hours: f64,
    /// DRAM that the VM took.
    pub dram_used_gib_hours: f64,
}
