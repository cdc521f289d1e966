//! Describes a version's public names, so that a later version can be held to them.

mod help;
mod openapi;
mod rust;
mod surface;

pub use help::command_line;
pub use openapi::rest_api;
pub use rust::Libraries;
pub use surface::Surface;
