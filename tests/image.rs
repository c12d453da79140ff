//! What can be checked of the Dockerfile without Docker.

use std::fs;
use std::process::Command;

/// The image's build gets neither `tests/` nor `benches/`.
#[test]
fn cargo_accepts_the_manifest_with_only_the_programs_source() -> std::io::Result<()> {
    let dir = tempfile::tempdir()?;
    fs::write(dir.path().join("Cargo.toml"), include_str!("../Cargo.toml"))?;
    fs::write(dir.path().join("Cargo.lock"), include_str!("../Cargo.lock"))?;
    fs::create_dir(dir.path().join("src"))?;
    fs::write(dir.path().join("src/main.rs"), "fn main() {}")?;
    let output = Command::new(env!("CARGO"))
        // Of the commands that look for each target's file, this one does the least.
        .args(["fetch", "--locked", "--offline", "--target", "host-tuple"])
        .current_dir(&dir)
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    Ok(())
}
