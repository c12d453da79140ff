//! What can be checked of the scripts without a server.

use std::process::Command;

#[test]
fn the_scripts_raise_the_users_soft_limit_on_open_files() -> std::io::Result<()> {
    let script = "set -e; ulimit -Sn 256; . scripts/lib/servers.sh; ulimit -Sn";
    let output = Command::new("bash")
        .args(["-c", script])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()?;
    let limit = String::from_utf8_lossy(&output.stdout);
    let is_raised = limit.trim().parse().is_ok_and(|limit: u64| limit > 256);
    assert!(is_raised, "{output:?}");
    Ok(())
}
