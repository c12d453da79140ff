//! Runs the host's binary in a container with a CPU quota. It needs no image from a registry.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const IMAGE: &str = "company-worker-bench-empty";

/// Makes an empty image, and tries a quota on it.
pub fn image() -> Result<&'static str> {
    let mut import = Command::new("docker");
    let import = import
        .args(["import", "-", IMAGE])
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut import = import.spawn()?;
    // An empty tar archive.
    import
        .stdin
        .take()
        .context("no pipe")?
        .write_all(&[0; 1024])?;
    ensure!(import.wait()?.success(), "cannot make an image");
    let trial = command(IMAGE, IMAGE, Path::new("/usr/bin/true"), &[]).output()?;
    // Docker only warns of a quota that it cannot keep.
    ensure!(
        trial.status.success() && trial.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&trial.stderr)
    );
    Ok(IMAGE)
}

/// The host's id of the process in a container.
pub fn pid(name: &str) -> Result<String> {
    let arguments = ["inspect", "--format", "{{.State.Pid}}", name];
    let output = Command::new("docker").args(arguments).output()?;
    ensure!(output.status.success(), "cannot inspect {name}");
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// `docker run` passes SIGTERM on, and ends with the program.
pub fn command(image: &str, name: &str, program: &Path, variables: &[(String, String)]) -> Command {
    let mut command = Command::new("docker");
    command
        .args([
            "run",
            "--rm",
            "--name",
            name,
            "--network",
            "host",
            "--cpus",
            "0.05",
            "--entrypoint",
        ])
        .arg(program);
    let shared = ["/usr", "/lib", "/lib64"]
        .map(Path::new)
        .into_iter()
        .chain([program]);
    for path in shared.filter(|path| path.exists()) {
        command
            .arg("--volume")
            .arg(format!("{0}:{0}:ro", path.display()));
    }
    for (name, value) in variables {
        command.args(["--env", &format!("{name}={value}")]);
    }
    command.arg(image);
    command
}
