//! The real binary's `publish --dry-run` on files as people have them. Needs no server.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cases;
mod defaults;
mod identity;
mod options;
mod roots;
mod support;
mod tables;
mod text;
mod values;
mod workbooks;
