//! Servers of a test's own. Each leaves a pid file, so that the script can end what a test did not.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use mongodb::Client;
use mongodb::bson::{Document, doc};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::until;

pub fn from_script(variable: &str) -> String {
    std::env::var(variable).expect("these tests need servers: run them with scripts/test")
}

pub fn scratch_dir() -> TempDir {
    TempDir::new_in(from_script("TEST_DIR")).unwrap()
}

/// Below the ephemeral range, so that no outgoing connection takes it while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(20_000..31_000).into());
    let candidates = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    candidates
        .into_iter()
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("scripts/lib")
        .join(name)
}

struct Server {
    child: Option<Child>,
    command: Command,
    dir: TempDir,
}

impl Server {
    fn new(script_name: &str, arguments: &[&str]) -> Self {
        let dir = scratch_dir();
        let mut command = Command::new(script(script_name));
        command.arg(dir.path()).args(arguments).kill_on_drop(true);
        let child = None;
        Self {
            child,
            command,
            dir,
        }
    }

    async fn start(&mut self, port: u16) {
        let child = self.child.insert(self.command.spawn().unwrap());
        until("a server listens", async || {
            if child.try_wait().unwrap().is_some() {
                panic!(
                    "{}",
                    std::fs::read_to_string(self.dir.path().join("log")).unwrap()
                );
            }
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
    }

    async fn kill(&mut self) {
        self.child.take().unwrap().kill().await.unwrap();
        std::fs::remove_file(self.dir.path().join("pid")).unwrap();
    }
}

pub struct Mongod {
    server: Server,
    pub port: u16,
}

impl Mongod {
    pub fn new(options: &[&str]) -> Self {
        Self::of(
            "mongod",
            &[&["--setParameter", "enableTestCommands=1"], options].concat(),
        )
    }

    fn of(program: &str, options: &[&str]) -> Self {
        let port = free_port();
        let server = Server::new(program, &[&[port.to_string().as_str()], options].concat());
        Self { server, port }
    }

    pub async fn standalone(options: &[&str]) -> Self {
        let mut mongod = Self::new(options);
        mongod.start().await;
        mongod
    }

    pub async fn replica_set(name: &str, size: usize, options: &[&str]) -> Vec<Self> {
        let mut members = Vec::new();
        for _ in 0..size {
            members.push(Self::standalone(&[&["--replSet", name], options].concat()).await);
        }
        let ports: Vec<_> = members.iter().map(|member| member.port).collect();
        initiate(name, &ports).await;
        members
    }

    pub async fn router(config_server: &Self) -> Self {
        let config = format!("config/127.0.0.1:{}", config_server.port);
        let mut mongos = Self::of("mongos", &["--configdb", &config]);
        mongos.start().await;
        mongos
    }

    pub async fn start(&mut self) {
        self.server.start(self.port).await;
    }

    pub async fn kill(&mut self) {
        self.server.kill().await;
    }

    pub async fn restart_as_replica_set(&mut self) {
        self.kill().await;
        self.server.command.args(["--replSet", "set"]);
        self.start().await;
        initiate("set", &[self.port]).await;
    }

    pub async fn restart_as_standalone(&mut self, options: &[&str]) {
        // A standalone does not replay the oplog, so it has only what a checkpoint has.
        let admin = self.client().await.database("admin");
        admin.run_command(doc! {"fsync": 1}).await.unwrap();
        self.kill().await;
        let old = self.server.command.as_std();
        let mut command = Command::new(old.get_program());
        let arguments = old.get_args().take_while(|word| *word != "--replSet");
        command.args(arguments).args(options).kill_on_drop(true);
        self.server.command = command;
        self.start().await;
    }

    pub fn url(&self) -> String {
        direct_url(self.port)
    }

    pub fn url_of_set(name: &str, members: &[Self]) -> String {
        let hosts: Vec<_> = members
            .iter()
            .map(|m| format!("127.0.0.1:{}", m.port))
            .collect();
        format!("mongodb://{}/?replicaSet={name}", hosts.join(","))
    }

    pub async fn primary(members: &mut [Self]) -> &mut Self {
        let mut found = None;
        until("there is a primary", async || {
            for (place, member) in members.iter().enumerate() {
                if is_primary(&member.client().await).await {
                    found = Some(place);
                }
            }
            found.is_some()
        })
        .await;
        &mut members[found.unwrap()]
    }

    pub async fn client(&self) -> Client {
        Client::with_uri_str(self.url()).await.unwrap()
    }

    pub async fn admin(&self, command: Document) -> Document {
        self.client()
            .await
            .database("admin")
            .run_command(command)
            .await
            .unwrap()
    }

    /// Turns a fail point on with `data`, or off.
    pub async fn fail(&self, point: &str, data: Option<Document>) {
        let mode = if data.is_some() { "alwaysOn" } else { "off" };
        self.admin(
            doc! {"configureFailPoint": point, "mode": mode, "data": data.unwrap_or_default()},
        )
        .await;
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.server.dir.path().join("log")).unwrap()
    }
}

pub fn direct_url(port: u16) -> String {
    format!("mongodb://127.0.0.1:{port}/?directConnection=true")
}

async fn is_primary(client: &Client) -> bool {
    let hello = client
        .database("admin")
        .run_command(doc! {"hello": 1})
        .await;
    hello.is_ok_and(|hello| hello.get_bool("isWritablePrimary").unwrap())
}

/// Makes a replica set of the servers, unless they are one.
pub async fn initiate(name: &str, ports: &[u16]) {
    let client = Client::with_uri_str(direct_url(ports[0])).await.unwrap();
    let member = |(port, id)| doc! {"_id": id, "host": format!("127.0.0.1:{port}")};
    let members: Vec<_> = ports.iter().zip(0..).map(member).collect();
    let config =
        doc! {"_id": name, "members": members, "settings": {"electionTimeoutMillis": 4000}};
    let _ = client
        .database("admin")
        .run_command(doc! {"replSetInitiate": config})
        .await;
    until("the set has a primary", async || {
        let hello = client
            .database("admin")
            .run_command(doc! {"hello": 1})
            .await
            .unwrap();
        hello.get_bool("isWritablePrimary").unwrap()
            || hello
                .get_str("primary")
                .is_ok_and(|primary| Some(primary) != hello.get_str("me").ok())
    })
    .await;
}

pub struct Rabbit {
    server: Server,
    pub port: u16,
    pub node: String,
}

impl Rabbit {
    pub fn new(config: &[&str]) -> Self {
        let port = free_port();
        let name = format!("node{port}");
        let ports = [port, free_port()].map(|port| port.to_string());
        let server = Server::new(
            "rabbitmq",
            &[&[name.as_str(), &ports[0], &ports[1]], config].concat(),
        );
        // Consumer timeouts are checked at each tick, by default once a minute.
        let advanced = "[{rabbit, [{channel_tick_interval, 500}]}].";
        std::fs::write(server.dir.path().join("advanced.config"), advanced).unwrap();
        let node = format!("{name}@localhost");
        Self { server, port, node }
    }

    pub async fn started(config: &[&str]) -> Self {
        let mut rabbit = Self::new(config);
        rabbit.start().await;
        rabbit
    }

    pub async fn start(&mut self) {
        self.server.start(self.port).await;
    }

    pub async fn kill(&mut self) {
        self.server.kill().await;
    }

    pub fn url(&self) -> String {
        amqp_url(self.port)
    }

    /// Returns the URL of the HTTP API.
    pub async fn enable_management(&self) -> String {
        let (port, file) = (free_port(), self.server.dir.path().join("plugins"));
        std::fs::write(&file, "[rabbitmq_management].").unwrap();
        let code = format!(
            r#"application:set_env(rabbitmq_management, tcp_config,
                   [{{ip, "127.0.0.1"}}, {{port, {port}}}], [{{persistent, true}}]),
               {{ok, _, _}} = rabbit_plugins:ensure({file:?})."#
        );
        self.control(&["eval", &code]).await;
        format!("http://127.0.0.1:{port}")
    }

    /// Stops the process where it is, with its connections open.
    pub fn freeze(&self) {
        let pid = self.server.child.as_ref().unwrap().id().unwrap();
        kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    }

    pub async fn control(&self, arguments: &[&str]) -> String {
        control(&self.node, arguments).await
    }
}

/// Runs `rabbitmqctl` on the broker that the tests share.
pub async fn control_shared(arguments: &[&str]) -> String {
    control("rabbit@localhost", arguments).await
}

async fn control(node: &str, arguments: &[&str]) -> String {
    // The wrapper that conda puts on PATH may swap HOME, and with it the cookie.
    let home = from_script("ERLANG_HOME");
    let cookie = std::fs::read_to_string(Path::new(&home).join(".erlang.cookie")).unwrap();
    let output = Command::new("rabbitmqctl")
        .env("HOME", home)
        .env(
            "RABBITMQ_CTL_ERL_ARGS",
            "-kernel inet_dist_use_interface {127,0,0,1}",
        )
        .args(["--quiet", "--erlang-cookie", &cookie, "--node", node])
        .args(arguments)
        .output();
    let output = output.await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn amqp_url(port: u16) -> String {
    format!("amqp://guest:guest@127.0.0.1:{port}/")
}
