use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;

#[derive(Debug)]
pub struct Output {
    code: Option<i32>,
    stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn is_refused(&self, mention: &str) {
        assert_eq!((self.code, &*self.stdout), (Some(1), ""), "{self:?}");
        assert_mentions(&self.stderr, &[mention]);
    }

    pub fn rows(&self) -> Vec<Value> {
        let values = serde_json::Deserializer::from_str(&self.stdout).into_iter();
        values.map(Result::unwrap).collect()
    }

    pub fn names(&self) -> Vec<Value> {
        self.rows().iter().map(|row| row["name"].clone()).collect()
    }
}

/// In any letter case.
#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    let lower = text.to_lowercase();
    for word in words {
        assert!(
            lower.contains(&word.to_lowercase()),
            "no {word:?} in {text}"
        );
    }
}

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!(
        "{}/tests/data/files/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

pub fn dry_run(content: impl AsRef<[u8]>, options: &[&str]) -> Output {
    dry_run_with(&[], content, options)
}

pub fn dry_run_with(
    settings: &[(&str, &str)],
    content: impl AsRef<[u8]>,
    options: &[&str],
) -> Output {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(content.as_ref()).unwrap();
    input.rewind().unwrap();
    let variable = |name: &str| {
        format!("COMPANY_WORKER.{name}")
            .replace('.', "__")
            .to_uppercase()
    };
    let variables = settings.iter().map(|(name, value)| (variable(name), value));
    run(command()
        .arg("-")
        .args(options)
        .envs(variables)
        .stdin(input))
}

/// With a settings file, on a file in `tests/data/files/values`.
pub fn dry_run_file(toml: &str, file: &str, options: &[&str]) -> Output {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/files/values");
    // The settings file is not in that folder, and a path in it starts at the file.
    let toml = toml.replace(
        "_file = \"corrections",
        &format!("_file = \"{folder}/corrections"),
    );
    let mut settings = tempfile::NamedTempFile::new().unwrap();
    settings.write_all(toml.as_bytes()).unwrap();
    let mut command = command();
    command.arg(file).args(options).current_dir(folder);
    run(command.arg("--config").arg(settings.path()))
}

/// With a settings file.
pub fn dry_run_under(toml: &str, content: impl AsRef<[u8]>, options: &[&str]) -> Output {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    dry_run_file(toml, file.path().to_str().unwrap(), options)
}

/// `TEST_BINARY` names another build, to show that a new test fails on it.
fn command() -> Command {
    let other = std::env::var("TEST_BINARY");
    let mut command = Command::new(
        other
            .as_deref()
            .unwrap_or(env!("CARGO_BIN_EXE_company-worker")),
    );
    command.args(["publish", "--dry-run"]).env_clear();
    command
}

fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    Output {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}
