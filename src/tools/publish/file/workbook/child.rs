//! The process that opens a workbook: it reads the file from standard input, and writes one `Item`
//! a line to standard output.

use std::io::{self, BufWriter, Read, Write};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::formats::{self, Request};
use super::item::Item;

/// Leaves room for the parent process and the program's code within the 256 MiB that `publish`
/// promises.
pub const MAX_MEMORY_MIB: u64 = 208;

/// An allocation beyond the limit aborts the process, which is how the parent learns of it.
pub fn run(request: &Request) -> anyhow::Result<()> {
    let (allowed, _) = getrlimit(Resource::RLIMIT_DATA)?;
    let limit = allowed.min(MAX_MEMORY_MIB << 20);
    setrlimit(Resource::RLIMIT_DATA, limit, limit)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;

    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    bytes.shrink_to_fit();
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut send = |item| {
        serde_json::to_writer(&mut out, &item)?;
        Ok(out.write_all(b"\n")?)
    };
    match formats::read(&bytes, request, &mut send) {
        Ok(None) => {}
        Ok(Some((mut archive, index))) => {
            send(Item::File)?;
            io::copy(&mut archive.by_index(index)?, &mut out)?;
        }
        Err(error) => send(Item::Failure(format!("{error:#}")))?,
    }
    Ok(out.flush()?)
}
