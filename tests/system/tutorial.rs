//! Runs the commands of `docs/tutorial.md`, and the example producer that it uses.

use std::fmt::Write;
use std::path::Path;

use crate::support::{Process, Scene, amqp_url, shared_ports};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// A block of text is what the commands before it must print. A reader is slower than the worker,
/// so those commands are run until they do.
fn script() -> String {
    let blocks = TUTORIAL.split("```").skip(1).step_by(2);
    let mut blocks = blocks.filter_map(|block| block.split_once('\n')).peekable();
    let mut script = "set -e\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n".to_owned();
    while let Some((language, commands)) = blocks.next() {
        match (
            language,
            blocks.next_if(|(language, _)| *language == "text"),
        ) {
            ("sh", None) => script += commands,
            ("sh", Some((_, output))) => {
                let has = |line| format!("grep -qF -- '{line}' output");
                let checks: Vec<_> = output.lines().map(has).collect();
                let run = format!("{{ {commands}}} >output && {}", checks.join(" && "));
                writeln!(script, "until {run}; do ((SECONDS < 100)) || {{ cat output; exit 1; }}; sleep 0.1; done").unwrap();
            }
            _ => {}
        }
    }
    script
}

#[tokio::test]
async fn the_tutorial_works_and_shows_its_files_as_they_are() {
    for file in [
        include_str!("../../examples/tutorial/settings.toml"),
        include_str!("../../examples/tutorial/corrections.csv"),
    ] {
        assert!(TUTORIAL.contains(file));
    }
    let scene = Scene::new().await;
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    std::os::unix::fs::symlink(examples, scene.dir.path().join("examples")).unwrap();
    std::fs::create_dir(scene.dir.path().join(".data")).unwrap();
    let queue = format!("{}.jobs", scene.name);
    let scene = scene.with("inputs.jobs.queue", &queue);

    let mut bash = scene.command_of("bash", &["-c", &script().replace("site.jobs", &queue)]);
    let folder = Path::new(env!("CARGO_BIN_EXE_company-worker"))
        .parent()
        .unwrap();
    bash.env(
        "PATH",
        format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()),
    );
    Process::spawn(bash).output().await.exits(0);
    assert_eq!(scene.documents().await.len(), 3);
}

#[tokio::test]
async fn the_example_producer_makes_a_queue_or_uses_one_of_any_kind() {
    let producer = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/producer.py");
    let url = format!("{}%2f", amqp_url(shared_ports()[0]));
    for is_quorum in [false, true] {
        let scene = Scene::new().await;
        if is_quorum {
            scene.declare_quorum(&scene.name, 1000).await;
        }
        let python = scene.command_of("python3", &[producer, &url, &scene.name, "{}"]);
        Process::spawn(python).output().await.exits(0);
        scene.reaches_depth(&scene.name, 1).await;
    }
}
